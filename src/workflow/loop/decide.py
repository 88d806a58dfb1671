"""`decide`: the next action of a task. A first run and a resume both come through here.

Invariants:
- A call in doubt gets no output and no new attempt, unless the other side deduplicates that attempt.
- Side effects run one at a time in the model's order, and a read waits for the side effects before it.
- A task does not fail while one of its operations is unsettled.
"""

from workflow.core.codes import FINISHED, BlockReason, CallError, Failure, NoReplyCause, Status, Verdict, WaitReason
from workflow.core.text import dumps
from workflow.ledger.operation import Operation, OperationStatus
from workflow.ledger.policy import Effect, Policy
from workflow.log.steps import Kind, Step
from workflow.loop import outcomes
from workflow.loop.actions import (
    Action,
    Attempt,
    Block,
    CallAction,
    Done,
    Fetch,
    Join,
    Look,
    Observed,
    Plan,
    Reconcile,
    Replay,
    SendRequest,
    Validate,
    Wait,
    Write,
)
from workflow.loop.recovery import (
    MAX_CRASHES_ALONE,
    MAX_UNANSWERED_ASKS,
    OVERRUN_PATIENCE_SECONDS,
    RECOVERY,
    Recovery,
)
from workflow.loop.state import Call, Ending, State
from workflow.responses.replies import NoReply, step_for_no_reply

# Each running read may hold a thread, so one turn cannot take them all.
MAX_RUNNING_CALLS = 32
_OVERRUN_POLL_SECONDS = 2.0

_JOIN, _REQUEST, _DONE = Join(), SendRequest(), Done()

_RENEWED = "A retry grants as much again."


def decide(state: State, now: float, seen: Observed) -> Action:
    if state.status in FINISHED:
        if state.status is Status.CANCELLED and (response_id := background_response(state)):
            return _JOIN if seen.requesting else _fetch_when_due(response_id, now, seen, cancel=True)
        return _DONE
    if state.crashes_alone >= MAX_CRASHES_ALONE:
        # Other tasks may wait for the operation of the attempt that died.
        if call := next((call for call in state.open_calls.values() if call.attempt_open), None):
            return _for_call(state, call, now, seen, winding_down=True)
        message = (
            f"Its worker died {state.crashes} times with no progress, the last {MAX_CRASHES_ALONE} running it alone."
        )
        return Block(BlockReason.CRASH_LOOP, message, next(iter(state.open_calls.values()), None))

    ending = state.ending or _limit_reached(state, now)
    held: list[Join | Wait | Block] = []
    action = _for_calls(state, now, seen, held, winding_down=ending is not None)
    action = action or _for_model(state, now, seen, ending)
    if action is not None and not isinstance(action, Join | Wait | Block):
        return action
    if action is not None:
        held.append(action)
    if not held:
        # Nothing is open, so the model has the last word still to say, or the task has no way on.
        return Write([Step(Kind.FAILED, code=ending.code, message=ending.message)]) if ending else _REQUEST
    return min(held, key=_urgency)


def background_response(state: State) -> str | None:
    return state.response_id if state.request and state.request.fact("background") else None


def _urgency(hold: Join | Wait | Block) -> tuple[int, float]:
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
    if limits.deadline is not None and state.started_at is not None and now >= state.started_at + limits.deadline:
        return Ending(Failure.DEADLINE_EXCEEDED, f"Not finished within {limits.deadline:g} seconds. {_RENEWED}")
    return None


def _for_model(state: State, now: float, seen: Observed, ending: Ending | None) -> Action | None:
    if seen.requesting:
        return _JOIN
    if state.request is not None:
        return _for_open_request(state, state.request, now, seen)
    if state.hosted_doubt:
        return _for_hosted_doubt(state.hosted_doubt, seen)
    if ending or any(not call.detached for call in state.open_calls.values()):
        return None
    if state.answer_text is not None:
        return Validate(state.answer_text)
    if state.open_calls and not state.history.unanswered:
        return None
    return Wait(WaitReason.BACKOFF, state.request_not_before) if now < state.request_not_before else _REQUEST


def _for_open_request(state: State, request: Step, now: float, seen: Observed) -> Action:
    if response_id := background_response(state):
        return _fetch_when_due(response_id, now, seen, cancel=False)
    if request.operation_id and request.operation_id not in seen.operations:
        return Look(request.operation_id)
    operation = seen.operations.get(request.operation_id or "")
    step = step_for_no_reply(state, NoReply(NoReplyCause.LOST, "The worker stopped before it had the response."), now)
    return Write([step], operation.unknown() if operation and operation.unsettled else None)


def _fetch_when_due(response_id: str, now: float, seen: Observed, *, cancel: bool) -> Fetch | Wait:
    return Wait(WaitReason.BACKGROUND, seen.next_fetch_at) if now < seen.next_fetch_at else Fetch(response_id, cancel)


def _for_hosted_doubt(operation_id: str, seen: Observed) -> Action:
    if (operation := seen.operations.get(operation_id)) is None:
        return Look(operation_id)
    if operation.unsettled:
        message = "A request that could run a write on an MCP server brought no usable response."
        return Block(BlockReason.OUTCOME_UNKNOWN, message, operation=operation)
    verdict = operation.verdicts.get(operation.attempt, Verdict.FAILED)
    step = Step(Kind.RECONCILED, operation_id=operation.id, name=operation.tool, status=verdict, content=operation.data)
    step.attempt, step.facts = operation.attempt, {"by": operation.settled_by}
    return Write([step])


def _for_calls(
    state: State, now: float, seen: Observed, held: list[Join | Wait | Block], *, winding_down: bool
) -> Action | None:
    """The first thing that can be done for an open call. Whatever holds the others goes into `held`."""
    behind_any = behind_effect = False
    for call in state.open_calls.values():
        is_read = call.policy is not None and call.policy.effect is Effect.READ
        if not (call.attempt_open or call.in_doubt):
            if winding_down or behind_effect:
                continue
            if behind_any and call.policy is not None and not is_read:
                behind_effect = True
                continue
        action = _JOIN if call.call_id in seen.running else _for_call(state, call, now, seen, winding_down)
        if isinstance(action, Attempt) and len(seen.running) >= MAX_RUNNING_CALLS:
            action = _JOIN
        if not isinstance(action, Join | Wait | Block):
            return action
        held.append(action)
        if not call.detached:
            behind_any, behind_effect = True, behind_effect or not is_read
    return None


def _for_call(state: State, call: Call, now: float, seen: Observed, winding_down: bool) -> CallAction:
    if obstacle := seen.obstacles.get(call.call_id):
        return obstacle
    if call.hosted:
        return _for_hosted_call(state, call)
    if call.policy is None:
        return Plan(call)
    operation_id = call.operation_id
    # A first attempt looks at nothing: storing its start either creates the operation or brings back the one there.
    if operation_id and operation_id not in seen.operations and (call.attempt or state.side_effects_closed):
        return Look(operation_id)
    operation = seen.operations.get(operation_id or "")
    if call.attempt_open:
        return outcomes.interrupted(state, call, operation, now)
    if call.in_doubt:
        if operation is None:
            raise RuntimeError(f"Operation {operation_id} of task {state.task_id} is missing from the log")
        return _for_doubt(state, call, call.policy, operation, now, may_rerun=not winding_down)
    if call.approved is False:
        return Write([outcomes.refusal(state, call, CallError.APPROVAL_DENIED, "A person denied this call.")])
    if operation and operation.status is OperationStatus.SUCCEEDED:
        if operation.belongs_to(state.task_id, call.call_id):
            return outcomes.settled_elsewhere(state, call, operation)
        return Replay(call, operation)
    if operation_id and state.side_effects_closed:
        message = "No new side effect starts once an answer has been rejected."
        return Write([outcomes.refusal(state, call, CallError.SIDE_EFFECTS_CLOSED, message)])
    if operation and operation.unsettled:
        return Wait(WaitReason.OPERATION, None, call, operation)
    if call.failures >= call.policy.max_attempts:
        message = "The tool failed and did nothing."
        return Write([outcomes.refusal(state, call, CallError.TOOL_EXECUTION_FAILED, message)])
    return _attempt_when_due(call, operation, now)


def _attempt_when_due(call: Call, operation: Operation | None, now: float) -> Attempt | Wait:
    return Wait(WaitReason.BACKOFF, call.not_before, call) if now < call.not_before else Attempt(call, operation)


def _for_doubt(
    state: State, call: Call, policy: Policy, operation: Operation, now: float, *, may_rerun: bool
) -> CallAction:
    if not (operation.unsettled and operation.belongs_to(state.task_id, call.call_id)):
        return outcomes.settled_elsewhere(state, call, operation)
    if may_rerun and is_deduplicated(call, policy, max(now, call.not_before)):
        return _attempt_when_due(call, operation, now)
    if call.unanswered_asks >= MAX_UNANSWERED_ASKS:
        return Block(BlockReason.OUTCOME_UNKNOWN, "The reconciler keeps failing.", call, operation)
    if call.unanswered_asks and now < call.not_before:
        return Wait(WaitReason.BACKOFF, call.not_before, call, operation)
    if not call.asked_too_early or operation.is_quiet(now):
        return Reconcile(call, operation)
    if now < operation.quiet_at:
        return Wait(WaitReason.SETTLE, operation.quiet_at, call, operation)
    if now < operation.quiet_at + OVERRUN_PATIENCE_SECONDS:
        return Wait(WaitReason.SETTLE, now + _OVERRUN_POLL_SECONDS, call, operation)
    return Block(BlockReason.OUTCOME_UNKNOWN, "The attempt is still running, long past its timeout.", call, operation)


def is_deduplicated(call: Call, policy: Policy, start: float) -> bool:
    """Whether an attempt that starts then may run although an earlier one is unknown."""
    return (
        RECOVERY[policy.effect] is Recovery.RUN_AGAIN_INSIDE_WINDOW
        and not call.rerun_refused
        and call.approved is not False
        and call.failures < policy.max_attempts
        and start + policy.timeout <= call.first_started_at + (policy.window or 0.0)
    )


def _for_hosted_call(state: State, call: Call) -> Write | Block:
    if call.approved is None and not state.side_effects_closed:
        return Block(BlockReason.APPROVAL, f"The MCP call {call.tool} needs approval.", call)
    approve = bool(call.approved)
    step = outcomes.call_step(Kind.MCP_APPROVAL_RESPONSE, call, "approved" if approve else "denied")
    step.content = dumps({"type": "mcp_approval_response", "approval_request_id": call.call_id, "approve": approve})
    return Write([step])
