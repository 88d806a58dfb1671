"""An example of each row of `RULES` and of each guard's refusal, written out apart from the table."""

from workflow.common.clock import Moment, Timer
from workflow.common.codes import Verdict
from workflow.ledger.operation import (
    BY_RECONCILER,
    FAILED,
    NEW,
    PENDING,
    STARTED,
    SUCCEEDED,
    UNKNOWN,
    Abandon,
    Awaiting,
    Confirm,
    CutOff,
    Decline,
    DeliverError,
    DeliverResult,
    Doubt,
    Expire,
    Grounds,
    LateEnd,
    Objection,
    OpenAttempt,
    Operation,
    Recall,
    Redeclare,
    Result,
    Rewind,
    Rewrite,
    RuleOut,
    Start,
    Succeed,
    Suspend,
    Undo,
)
from workflow.ledger.policy import Effect, Policy

WRITE = Policy(Effect.WRITE, 60.0, 10.0, 3)
IDEMPOTENT = Policy(Effect.IDEMPOTENT, 60.0, 10.0, 3, 300.0)
TRANSACTIONAL = Policy(Effect.TRANSACTIONAL, 60.0, 10.0, 3)
RESULT = Result(json='"done"')
OPERATOR = "operator:ada"
RUNNING = (OpenAttempt(1, "worker", "token"),)


def at(seconds):
    return Moment(1000.0 + seconds, "boot", seconds)


def operation(status, policy=WRITE, **fields):
    """Task t's call c started its first attempt at second 0."""
    new = Operation("op", None, "pay")
    if status is NEW:
        return new
    started = {"version": 1, "attempt": 1, "task_id": "t", "call_id": "c", "first_attempt": 1, "first_start": at(0)}
    started |= {"status": status, "policy": policy, "landing": Timer(at(0), policy.reach), "reconcilable": True}
    return new._replace(**started | fields)


def start(policy=WRITE, task="t", **fields):
    return Start(task, "c", policy, "worker", "next", **fields)


def rule_out(seconds=70, attempt=1, by=OPERATOR, grounds=Grounds.NONE):
    return RuleOut(by, attempt, at(seconds), grounds)


FINAL = rule_out(1, by=BY_RECONCILER, grounds=Grounds.PROOF)
GONE = RUNNING[0]._replace(worker_gone=at(1))


NOW = at(100)
UNSETTLED = (STARTED, UNKNOWN)
DOUBT = Doubt(Start("t", "c", WRITE), Rewind(1, at(90)))
DUE, FOR_EVER = Awaiting(NOW.at), Awaiting()

# An operation, an event, and the status that follows at NOW.
ALLOWED = [
    (operation(NEW), start(), STARTED),
    (operation(FAILED), start(task="other"), STARTED),
    (operation(UNKNOWN, IDEMPOTENT), start(IDEMPOTENT), STARTED),
    (operation(STARTED), Succeed(RESULT), SUCCEEDED),
    (operation(STARTED, IDEMPOTENT, is_rerun=True), Decline(), UNKNOWN),
    (operation(STARTED), Decline(), FAILED),
    (operation(STARTED, TRANSACTIONAL), CutOff(ended=False), FAILED),
    *((operation(status), CutOff(ended=True), UNKNOWN) for status in UNSETTLED),
    (operation(STARTED, TRANSACTIONAL), Abandon(), FAILED),
    *((operation(status), Abandon(), UNKNOWN) for status in UNSETTLED),
    *((operation(status), Confirm(OPERATOR, RESULT, 1), SUCCEEDED) for status in UNSETTLED),
    (operation(UNKNOWN, open_attempts=RUNNING, reconcilable=False), Confirm(BY_RECONCILER, RESULT), SUCCEEDED),
    (operation(UNKNOWN, attempt=2), Confirm(OPERATOR, RESULT, 1), SUCCEEDED),
    *((operation(status), rule_out(), FAILED) for status in UNSETTLED),
    (operation(UNKNOWN, reconcilable=False), rule_out(attempt=None), FAILED),
    *((operation(UNKNOWN), rule_out(by=BY_RECONCILER, grounds=each), FAILED) for each in set(Grounds) - {Grounds.NONE}),
    (operation(UNKNOWN), FINAL, FAILED),
    (operation(UNKNOWN, open_attempts=(GONE._replace(is_dead=True),)), FINAL, FAILED),
    (operation(UNKNOWN, attempt=2, verdicts={1: Verdict.NOT_APPLIED}), rule_out(attempt=2), FAILED),
    *(
        (operation(status, open_attempts=RUNNING), LateEnd("token", RESULT), SUCCEEDED)
        for status in (*UNSETTLED, FAILED)
    ),
    (operation(SUCCEEDED, open_attempts=RUNNING), LateEnd("token", RESULT), SUCCEEDED),
    *(
        (operation(each, open_attempts=RUNNING), LateEnd("token", None), each)
        for each in (*UNSETTLED, FAILED, SUCCEEDED)
    ),
    *((operation(status), Suspend(DUE), PENDING) for status in UNSETTLED),
    (operation(PENDING), Abandon(), PENDING),
    (operation(SUCCEEDED), Undo("op_undo"), SUCCEEDED),
    (operation(SUCCEEDED, TRANSACTIONAL), Rewrite(), SUCCEEDED),
    *((operation(status, open_attempts=RUNNING), DeliverResult(RESULT), SUCCEEDED) for status in (*UNSETTLED, PENDING)),
    (operation(PENDING), DeliverError(), FAILED),
    (operation(PENDING, attempt=2), DeliverError(2), FAILED),
    *((operation(status), DeliverError(), status) for status in UNSETTLED),
    (operation(PENDING, awaiting=DUE), Expire(), UNKNOWN),
    (operation(PENDING, awaiting=DUE._replace(otherwise="{}")), Expire(), FAILED),
    *((operation(status, open_attempts=RUNNING), LateEnd("token", None, DUE), PENDING) for status in UNSETTLED),
    (operation(UNKNOWN, attempt=2, open_attempts=RUNNING), LateEnd("token", None, DUE), UNKNOWN),
    (operation(PENDING, open_attempts=RUNNING), LateEnd("token", RESULT), SUCCEEDED),
    (operation(PENDING, open_attempts=RUNNING), LateEnd("token", None), PENDING),
    *((operation(status), DOUBT, UNKNOWN) for status in (NEW, FAILED)),
    *((operation(status), DOUBT, status) for status in (*UNSETTLED, PENDING)),
    *(
        (operation(status), Recall(start(), OPERATOR, RESULT), SUCCEEDED)
        for status in (NEW, *UNSETTLED, PENDING, FAILED)
    ),
    (operation(UNKNOWN), Redeclare(WRITE._replace(timeout=90.0)), UNKNOWN),
]

# An operation, an event, and the one objection to it at NOW.
REFUSED = [
    (operation(UNKNOWN, IDEMPOTENT), start(IDEMPOTENT, task="other"), Objection.ANOTHER_CALLS),
    (operation(UNKNOWN), start(), Objection.OUTSIDE_WINDOW),
    (operation(UNKNOWN, IDEMPOTENT), start(IDEMPOTENT._replace(window=169.0)), Objection.OUTSIDE_WINDOW),
    (operation(UNKNOWN, IDEMPOTENT), start(IDEMPOTENT._replace(timeout=191.0)), Objection.OUTSIDE_WINDOW),
    (operation(STARTED, TRANSACTIONAL), Confirm(OPERATOR, RESULT), Objection.TRANSACTIONAL),
    (operation(UNKNOWN), Confirm(OPERATOR, RESULT, 2), Objection.OTHER_ATTEMPT),
    (operation(STARTED, open_attempts=RUNNING), Confirm(OPERATOR, RESULT), Objection.RUNNING),
    (operation(STARTED, TRANSACTIONAL), rule_out(), Objection.TRANSACTIONAL),
    (operation(UNKNOWN, attempt=2), rule_out(attempt=1), Objection.OTHER_ATTEMPT),
    (operation(UNKNOWN), rule_out(attempt=2), Objection.OTHER_ATTEMPT),
    (operation(UNKNOWN, attempt=2, verdicts={1: Verdict.FAILED}), rule_out(attempt=None), Objection.ATTEMPT_UNNAMED),
    (operation(UNKNOWN, open_attempts=RUNNING), rule_out(), Objection.RUNNING),
    (operation(UNKNOWN, open_attempts=(RUNNING[0]._replace(lapsed_lease=30.0),)), rule_out(), Objection.RUNNING),
    (operation(UNKNOWN), rule_out(69), Objection.MAY_STILL_LAND),
    (
        operation(UNKNOWN, open_attempts=(RUNNING[0]._replace(worker_gone=at(61)),)),
        rule_out(),
        Objection.MAY_STILL_LAND,
    ),
    (operation(UNKNOWN, reconcilable=False), FINAL, Objection.NOT_RECONCILABLE),
    (operation(UNKNOWN), rule_out(by=BY_RECONCILER), Objection.UNBOUNDED),
    (operation(UNKNOWN), rule_out(69, by=BY_RECONCILER, grounds=Grounds.SETTLE), Objection.MAY_STILL_LAND),
    (operation(UNKNOWN, open_attempts=RUNNING), FINAL, Objection.RUNNING),
    (operation(UNKNOWN, open_attempts=(GONE,)), FINAL, Objection.MAY_STILL_LAND),
    (operation(UNKNOWN, doubted=(1, 1)), FINAL, Objection.MAY_STILL_LAND),
    (operation(STARTED, TRANSACTIONAL), DeliverResult(RESULT), Objection.TRANSACTIONAL),
    (operation(STARTED, TRANSACTIONAL), DeliverError(), Objection.TRANSACTIONAL),
    (operation(PENDING), DeliverResult(RESULT, 2), Objection.OTHER_ATTEMPT),
    *((operation(status, attempt=2), DeliverError(1), Objection.OTHER_ATTEMPT) for status in (STARTED, PENDING)),
    *((operation(status, attempt=2), DeliverError(), Objection.ATTEMPT_UNNAMED) for status in (STARTED, PENDING)),
    (operation(PENDING, awaiting=FOR_EVER), Expire(), Objection.NOT_DUE),
    (operation(PENDING, awaiting=Awaiting(NOW.at + 1, "{}")), Expire(), Objection.NOT_DUE),
    (operation(STARTED, open_attempts=RUNNING), LateEnd("never stored", RESULT), Objection.ALREADY_ENDED),
    (operation(STARTED, open_attempts=RUNNING), LateEnd("never stored", None), Objection.ALREADY_ENDED),
]
