"""`decide`: the next action of a task. A first run and a resume both come through here.

Invariants:
- Side effects run one at a time in the model's order, and a read waits for the side effects before it.
  Child tasks that the model asks for together run side by side.
- A task does not fail while one of its operations is unsettled.
"""

from dataclasses import replace
from math import inf

from workflow.common.clock import Moment
from workflow.common.codes import FINISHED, BlockReason, Ending, Failure, NoReplyCause, Status, Verdict, WaitReason
from workflow.common.money import dollars
from workflow.ledger.operation import STARTED, CutOff, must, transition
from workflow.ledger.policy import Effect
from workflow.log import steps
from workflow.loop import family, wording
from workflow.loop.actions import (
    Action,
    Attempt,
    Block,
    Collect,
    Done,
    Fetch,
    Join,
    Look,
    Observed,
    SendRequest,
    Validate,
    Wait,
    Write,
)
from workflow.loop.calls import decide_call
from workflow.loop.decisions import ASKS_CONSENT
from workflow.loop.recovery import MAX_CRASHES_ALONE
from workflow.loop.state import State
from workflow.loop.turns import seconds_left, step_for_no_reply
from workflow.responses.replies import NoReply

# Each running read may hold a thread, so one turn cannot take them all.
MAX_RUNNING_CALLS = 32

_JOIN, _REQUEST, _DONE = Join(), SendRequest(), Done()
_HOLDS = (Join, Wait, Block)

_RENEWED = "A retry grants as much again."


def decide(state: State, now: Moment, observed: Observed) -> Action:
    action, pause = _unpaused(state, now, observed), observed.client_pause
    if pause and now.at < pause.until and isinstance(action, SendRequest | Fetch):
        return Wait(WaitReason.CLIENT_PAUSED, pause.until)
    return action


def _unpaused(state: State, now: Moment, observed: Observed) -> Action:
    if state.status in FINISHED:
        if state.status is Status.CANCELLED and (response_id := state.background_response):
            return _JOIN if observed.requesting else _fetch_when_due(response_id, now, observed, cancel=True)
        if state.request and state.request.job_bytes and not observed.awaits_job:
            return Collect(state.request)  # for its cost
        return _DONE
    if state.unreadable:
        return Block(BlockReason.UNREADABLE, f"{state.unreadable} Run it with the release that wrote it.")
    if state.crashes_alone >= MAX_CRASHES_ALONE:
        # Other tasks may wait for the operation of the attempt that died.
        if call := next((call for call in state.open_calls.values() if call.is_running), None):
            return decide_call(state, call, now, observed, may_rerun=False)
        message = (
            f"Its worker died {state.crashes} times with no progress, the last {MAX_CRASHES_ALONE} running it alone."
        )
        return Block(BlockReason.CRASH_LOOP, message, next(iter(state.open_calls.values()), None))

    ending = state.ending or _limit_reached(state, now.at)
    held: list[Join | Wait | Block] = []
    action = _for_calls(state, now, observed, held, winding_down=ending is not None)
    action = action or _for_model(state, now, observed, ending)
    if action is not None and not isinstance(action, _HOLDS):
        return action
    if action is not None:
        held.append(action)
    if not held:
        # Nothing is open, so the model has the last word still to say, or the task has no way on.
        return Write([steps.Failed(code=ending.code, message=ending.message)]) if ending else _REQUEST
    first = min(held, key=_urgency)
    if isinstance(first, Block) and first.reason in ASKS_CONSENT and 0 < (left := seconds_left(state, now.at)) < inf:
        return replace(first, deadline=now.at + left)
    timers = [hold.until for hold in held if isinstance(hold, Wait) and hold.until is not None]
    if isinstance(first, Wait) and first.reason is WaitReason.SLEEP and (left := seconds_left(state, now.at)) > 0:
        timers.append(now.at + left)  # it wakes to fail at its deadline
    return replace(first, until=min(timers)) if isinstance(first, Wait) and timers else first


def _urgency(hold: Join | Wait | Block) -> tuple[int, float]:
    if isinstance(hold, Wait) and hold.may_take_days:
        # It must not hide a block. Of several children, the last to start is likely to be the last to end.
        return 4, -hold.call.step.seq if hold.call and hold.call.is_child else hold.until or inf
    if isinstance(hold, Wait) and hold.until is not None:
        return 0, hold.until
    return (1 if isinstance(hold, Join) else 2 if isinstance(hold, Block) else 3), 0.0


def _limit_reached(state: State, now: float) -> Ending | None:
    """Checked before tools run too, so that no effect is started whose result the model could never be given."""
    limits = state.limits
    if state.answer_text is not None or state.request is not None:
        return None
    if state.turn - state.turns_before >= limits.max_turns:
        return Ending(Failure.TURN_LIMIT, f"No valid answer after {limits.max_turns} turns. {_RENEWED}")
    tokens = state.input_tokens + state.output_tokens - state.tokens_before
    if limits.token_budget is not None and tokens >= limits.token_budget:
        return Ending(Failure.TOKEN_LIMIT, f"Used {tokens} tokens of a budget of {limits.token_budget}. {_RENEWED}")
    if limits.cost_budget is not None:
        if state.unpriced > state.unpriced_before:
            return Ending(Failure.COST_LIMIT, "A response has no known price, so cost_budget cannot be kept.")
        if (cost := state.cost - state.cost_before) >= limits.cost_budget:
            spent = f"Spent {dollars(cost)} of a budget of {dollars(limits.cost_budget)}."
            return Ending(Failure.COST_LIMIT, f"{spent} {_RENEWED}")
    if limits.deadline is not None and state.started_at is not None and now >= state.started_at + limits.deadline:
        return Ending(Failure.DEADLINE_EXCEEDED, f"Not finished within {limits.deadline:g} seconds. {_RENEWED}")
    return None


def _for_model(state: State, now: Moment, observed: Observed, ending: Ending | None) -> Action | None:
    if state.has_no_model:
        return None if ending or state.open_calls else family.next_without_model(state)
    if observed.requesting:
        return _JOIN
    if state.request is not None:
        return _for_open_request(state, state.request, now, observed)
    if state.hosted_doubt:
        return _for_hosted_doubt(state.hosted_doubt, observed)
    if ending or any(not call.detached for call in state.open_calls.values()):
        return None
    if state.answer_text is not None:
        return Validate(state.answer_text)
    if state.open_calls and not state.history.unanswered:
        return None
    return Wait(WaitReason.BACKOFF, state.request_not_before) if now.at < state.request_not_before else _REQUEST


def _for_open_request(state: State, request: steps.RequestSent, now: Moment, observed: Observed) -> Action:
    if request.job_bytes:
        return Wait(WaitReason.JOB) if observed.awaits_job else Collect(request)
    if response_id := state.background_response:
        return _fetch_when_due(response_id, now, observed, cancel=False)
    if request.operation_id and request.operation_id not in observed.operations:
        return Look(request.operation_id)
    operation = observed.operations.get(request.operation_id or "")
    lost = NoReply(NoReplyCause.LOST, "The worker stopped before it had the response.")
    if operation and operation.status is STARTED:
        return Write([step_for_no_reply(state, lost, now.at)], must(transition(operation, CutOff(ended=False), now)))
    return Write([step_for_no_reply(state, lost, now.at)])


def _fetch_when_due(response_id: str, now: Moment, observed: Observed, *, cancel: bool) -> Fetch | Wait:
    due_at = observed.next_fetch_at
    return Wait(WaitReason.BACKGROUND, due_at) if now.at < due_at else Fetch(response_id, cancel)


def _for_hosted_doubt(operation_id: str, observed: Observed) -> Action:
    if (operation := observed.operations.get(operation_id)) is None:
        return Look(operation_id)
    if operation.unsettled:
        message = "A request that could run a write on an MCP server brought no usable response."
        return Block(BlockReason.OUTCOME_UNKNOWN, message, operation=operation)
    verdict = operation.verdicts.get(operation.attempt, Verdict.FAILED)
    step = steps.Reconciled(
        verdict=verdict,
        attempt=operation.attempt,
        operation_id=operation.id,
        tool=operation.tool,
        by=operation.settled_by,
        content=operation.data,
        note={Verdict.APPLIED: wording.HOSTED_APPLIED, Verdict.FAILED: wording.HOSTED_FAILED}.get(verdict),
    )
    return Write([step])


def _for_calls(
    state: State, now: Moment, observed: Observed, held: list[Join | Wait | Block], *, winding_down: bool
) -> Action | None:
    """The first thing that can be done for an open call. Whatever holds the others goes into `held`."""
    behind_any = behind_effect = behind_child = False
    for call in state.open_calls.values():
        is_read = call.plan is not None and call.plan.effect is Effect.READ
        # An undo takes a task's children one at a time, the newest first.
        is_beside = is_read or (call.is_child and not state.has_no_model)
        if not (call.is_running or call.in_doubt):
            if winding_down or behind_effect:
                continue
            if behind_any and call.plan is not None and (not is_beside or (is_read and behind_child)):
                behind_effect = True
                continue
        running = call.call_id in observed.running
        action = _JOIN if running else decide_call(state, call, now, observed, may_rerun=not winding_down)
        if isinstance(action, Attempt) and len(observed.running) >= MAX_RUNNING_CALLS:
            action = _JOIN
        if not isinstance(action, _HOLDS):
            return action
        held.append(action)
        if not call.detached:
            behind_any, behind_effect = True, behind_effect or not is_beside
            behind_child = behind_child or call.is_child
    return None
