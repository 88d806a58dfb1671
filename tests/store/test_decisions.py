"""Operators' decisions, alone and against each other."""

import json
from threading import Barrier

import pytest

from tests.support.payments import REFUND, Payments, drop, pay_after, pay_and_drop, pay_before
from tests.support.rig import PATIENCE, codes, data, turns
from workflow import DecisionRefused, InputError, NotFound, Operator
from workflow.testing import Fault, call


def unknown(rig, payments, **options):
    """An engine, and the operation that its task "t" is blocked on, long after that attempt."""
    engine = rig.engine(payments.tool(**options))
    operation_id = engine.run("clerk", turns(REFUND), id="t").blocked.operation_id
    rig.clock.advance(100)
    return engine, operation_id


def race(rig, *decisions):
    """Each decides through an engine of its own, all at once. Returns which of them were not refused."""
    start = Barrier(len(decisions), timeout=PATIENCE)

    def decide(engine, decision):
        start.wait()
        try:
            return bool(decision(engine))
        except DecisionRefused:
            return False

    racing = [rig.meanwhile(decide, rig.engine(), decision) for decision in decisions]
    return [each.result(PATIENCE) for each in racing]


@pytest.mark.parametrize(
    ("verdict", "told", "attempts"),
    [("applied", "ok", 1), ("not_applied", "ok", 2), ("failed", "TOOL_EXECUTION_FAILED", 1)],
)
def test_a_resolution_is_logged_and_the_next_resume_acts_on_it(rig, verdict, told, attempts):
    payments = Payments(drop)
    engine, operation_id = unknown(rig, payments, max_attempts=1)
    task = engine.resolve(operation_id, **{verdict: True}, by="finance", reason="銀行對帳單'; --")
    assert (task.status, len(payments.attempts)) == ("queued", 1)
    assert (codes(engine.resume()[0]), len(payments.attempts)) == ([told], attempts)
    logged = rig.query("SELECT task_id, operation_id, verdict, actor, reason FROM workflow_audit_decisions")
    assert logged == [("t", operation_id, verdict, "finance", "銀行對帳單'; --")]


def test_decisions_that_do_not_fit_are_refused_and_change_nothing(rig):
    engine, operation_id = unknown(rig, Payments(pay_and_drop))
    engine.run("clerk", turns(), id="done")
    before = rig.query("SELECT * FROM workflow_tasks ORDER BY id")
    for error, message, decide in [
        (InputError, "exactly one", lambda: engine.resolve(operation_id)),
        (InputError, "exactly one", lambda: engine.resolve(operation_id, applied=None, failed=True)),
        (InputError, "cannot be stored", lambda: engine.resolve(operation_id, applied=object())),
        (NotFound, "no operation", lambda: engine.resolve("op_\x00", failed=True)),
        (NotFound, "no task", lambda: engine.cancel("nobody")),
        (DecisionRefused, "needs no approval", lambda: engine.approve("t")),
        (DecisionRefused, "needs no approval", lambda: engine.deny("done")),
        (DecisionRefused, "already completed", lambda: engine.cancel("done")),
        (DecisionRefused, "Only a failed or blocked", lambda: engine.retry("done")),
    ]:
        with pytest.raises(error, match=message):
            decide()
    assert rig.query("SELECT * FROM workflow_tasks ORDER BY id") == before
    assert (rig.query("SELECT * FROM workflow_audit_decisions"), rig.operations()) == ([], [("unknown", 1, None)])


def test_an_attempt_that_a_live_worker_is_running_cannot_be_resolved(rig):
    latch = rig.latch()
    payments = Payments(pay_after(latch))
    engine = rig.engine(payments.tool())
    rig.run_until(latch, engine, REFUND)
    with pytest.raises(DecisionRefused, match="still running"):
        engine.resolve(payments.attempts[0].operation_id, applied=1)


def test_a_lost_workers_attempt_can_be_resolved_before_any_resume(rig):
    latch = rig.latch()
    payments = Payments(pay_before(latch))
    rig.run_until(latch, rig.engine(payments.tool()), REFUND)
    successor = rig.successor(payments.tool())
    successor.resolve(payments.attempts[0].operation_id, applied="seen")
    assert (data(successor.resume()[0]), payments.refunds) == (["seen"], [("42", 500)])


@pytest.mark.parametrize(("verdict", "told"), [("not_applied", "replayed"), ("failed", "TOOL_EXECUTION_FAILED")])
def test_another_task_may_take_a_ruled_out_operation_over_before_its_own_task_resumes(rig, verdict, told):
    payments = Payments(drop)
    engine, operation_id = unknown(rig, payments)
    engine.resolve(operation_id, **{verdict: True})
    assert (codes(engine.run("clerk", turns(REFUND))), codes(engine.wait("t"))) == (["ok"], [told])
    assert payments.refunds == [("42", 500)]


def test_of_operators_who_resolve_at_once_one_wins(rig):
    engine, operation_id = unknown(rig, Payments(pay_and_drop))
    won = race(rig, *(lambda engine, n=n: engine.resolve(operation_id, applied=n) for n in range(3)))
    assert sum(won) == len(rig.query("SELECT * FROM workflow_audit_decisions")) == 1
    assert data(engine.wait("t")) == [won.index(True)]


def test_of_an_approval_and_a_denial_at_once_one_wins(rig):
    payments = Payments()
    engine = rig.engine(payments.tool(approval=True))
    engine.run("clerk", turns(REFUND), id="t")
    approved, denied = race(rig, lambda engine: engine.approve("t"), lambda engine: engine.deny("t"))
    assert approved != denied
    assert (codes(engine.wait("t")), len(payments.refunds)) == (["ok" if approved else "APPROVAL_DENIED"], approved)


def test_a_cancellation_that_races_a_resolution_and_a_retry_stands(rig):
    payments = Payments(drop)
    engine, operation_id = unknown(rig, payments)
    cancelled, resolved, _ = race(
        rig,
        lambda engine: engine.cancel("t"),
        lambda engine: engine.resolve(operation_id, not_applied=True),
        lambda engine: engine.retry("t"),
    )
    assert cancelled and resolved
    assert (engine.resume(), engine.wait("t").status, payments.refunds) == ([], "cancelled", [])


def test_a_cancelled_task_stays_cancelled_and_its_unknown_stays_resolvable(rig):
    payments = Payments(pay_and_drop)
    engine, operation_id = unknown(rig, payments)
    with Operator(rig.url) as operator:
        operator.cancel("t")
        assert rig.operations() == [("unknown", 1, None)]
        assert engine.run("clerk", turns(REFUND), id="later").blocked.operation_id == operation_id
        with pytest.raises(DecisionRefused, match="cancelled"):
            operator.retry("t")
        assert operator.resolve(operation_id, applied="seen").status == "cancelled"
    assert [(task.id, data(task)) for task in engine.resume()] == [("later", ["seen"])]
    assert (engine.run("clerk", turns(REFUND), id="t").status, payments.refunds) == ("cancelled", [("42", 500)])


def test_a_cancellation_records_where_each_call_stood_and_keeps_finished_effects(rig):
    latch = rig.latch()
    engine = rig.engine(Payments(lambda service: service(), pay_after(latch)).tool())
    rig.run_until(latch, engine, [call("refund", order_id=order, cents=1) for order in "123"])
    task = engine.cancel("held")
    [payload] = rig.column("SELECT payload FROM workflow_audit_steps WHERE kind = 'decision'")
    standing = {task.calls[1].call_id: "running", task.calls[2].call_id: "not_started"}
    assert json.loads(payload)["facts"] == {"model": "idle", "calls": standing}
    assert (codes(task), rig.operations()) == (["ok", None, None], [("succeeded", 1, "tool"), ("unknown", 1, None)])


def test_a_task_that_is_cancelled_while_it_is_being_authorized_starts_nothing(rig):
    payments = Payments()
    engine = rig.engine(payments.tool(authorize=lambda ctx, **_: bool(engine.cancel(ctx.task_id))))
    assert (engine.run("clerk", turns(REFUND)).status, payments.attempts, rig.operations()) == ("cancelled", [], [])


def test_a_retry_goes_on_from_the_last_good_step_with_every_result(rig):
    payments = Payments(lambda service: (service(), rig.server.inject(Fault.http(400, param="model"))))
    engine = rig.engine(payments.tool(key=None, scope="call"))
    assert engine.run("clerk", turns(REFUND), id="t").error.code == "REQUEST_REJECTED"
    assert sorted(race(rig, *[lambda engine: engine.retry("t")] * 2)) == [False, True]
    assert (engine.wait("t").answer, payments.refunds) == ("done", [("42", 500)])
    assert rig.requests[1] == rig.requests[2] and len(rig.requests) == 3
