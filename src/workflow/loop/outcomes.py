"""The steps that record how an attempt, a call or a reconciliation ended, with the operation's change."""

from dataclasses import dataclass

from workflow.core.codes import CUT_OFF, AttemptOutcome, CallError, Verdict
from workflow.core.errors import EndTask, ToolError
from workflow.core.text import label
from workflow.ledger import envelope
from workflow.ledger.operation import BY_RECONCILER, BY_ROLLBACK, BY_TOOL, Operation, OperationStatus
from workflow.ledger.policy import Effect
from workflow.log.steps import Kind, Step
from workflow.loop.actions import Write
from workflow.loop.state import Call, State
from workflow.responses.replies import brief


@dataclass(frozen=True, slots=True)
class Result:
    outcome: AttemptOutcome
    data: str | None = None  # JSON
    error: ToolError | None = None
    trace: str | None = None


def call_step(kind: Kind, call: Call, status: str | None = None) -> Step:
    return Step(kind, call_id=call.call_id, operation_id=call.operation_id, name=call.tool, status=status)


def success_output(state: State, call: Call, data: str | None, *, replayed: bool = False) -> Step:
    step = call_step(Kind.FUNCTION_CALL_OUTPUT, call, "replayed" if replayed else "ok")
    named = call.call_id if state.names_calls else None
    step.content = envelope.success(data or envelope.unavailable("was erased"), call_id=named, replayed=replayed)
    return step


def error_output(state: State, call: Call, error: ToolError) -> Step:
    step = call_step(Kind.FUNCTION_CALL_OUTPUT, call, "error")
    named = call.call_id if state.names_calls else None
    step.code, step.message = label(error.code) or "ERROR", brief(error.message)
    step.content = envelope.failure(error.code, error.message, error.retryable, call_id=named)
    step.facts = {"ends_task": True} if isinstance(error, EndTask) else None
    return step


def refusal(state: State, call: Call, code: CallError, message: str) -> Step:
    return error_output(state, call, ToolError(code, message, code.retryable))


def replay(state: State, call: Call, operation: Operation) -> Step:
    if call.plan and call.plan.fact("digest") == operation.digest:
        return success_output(state, call, operation.data, replayed=True)
    message = "This operation was already carried out with other arguments. Nothing was run."
    return refusal(state, call, CallError.OPERATION_CONFLICT, message)


def finished(state: State, call: Call, operation: Operation | None, result: Result, now: float) -> Write:
    """`operation` is the version under which the attempt ran, or None if there is nothing to change."""
    outcome = result.outcome
    step = call_step(Kind.TOOL_FINISHED, call, outcome)
    step.attempt, step.trace = call.attempt, result.trace
    steps = [step]
    if outcome is AttemptOutcome.OK:
        steps.append(success_output(state, call, result.data))
    elif result.error:
        step.code = label(result.error.code)
        # An error speaks for its own attempt. If an earlier one may have run, the model is told nothing yet.
        if not call.in_doubt:
            steps.append(error_output(state, call, result.error))
    if operation is None:
        return Write(steps)
    if call.policy and outcome not in (AttemptOutcome.TIMEOUT, AttemptOutcome.INTERRUPTED):
        operation = operation.thread_ended(call.attempt, now + call.policy.settle)
    if outcome is AttemptOutcome.OK:
        return Write(steps, operation.succeeded(now, BY_TOOL, output_seq=state.seq + len(steps)))
    return Write(steps, unsuccessful(call, operation, outcome, now))


def unsuccessful(call: Call, operation: Operation, outcome: AttemptOutcome, now: float) -> Operation:
    if outcome in CUT_OFF and operation.effect is Effect.TRANSACTIONAL:
        # The tool's own commit needs the version that this replaces, so only one of the two can be stored.
        return operation.failed(now, BY_ROLLBACK)
    return operation.unknown() if outcome in CUT_OFF or call.in_doubt else operation.failed(now, BY_TOOL)


def interrupted(state: State, call: Call, operation: Operation | None, now: float) -> Write:
    """Closes an attempt whose worker lost the task."""
    if operation and operation.belongs_to(state.task_id, call.call_id):
        if operation.status is OperationStatus.STARTED:
            return finished(state, call, operation, Result(AttemptOutcome.INTERRUPTED), now)
        if operation.status is OperationStatus.SUCCEEDED and operation.settled_by == BY_TOOL:
            return finished(state, call, None, Result(AttemptOutcome.OK, operation.data), now)
    return finished(state, call, None, Result(AttemptOutcome.INTERRUPTED), now)


def verdict_step(call: Call, verdict: Verdict, by: str | None) -> Step:
    step = call_step(Kind.RECONCILED, call, verdict)
    step.attempt, step.facts = call.attempt, {"by": by}
    return step


def reconciled(
    state: State, call: Call, operation: Operation, data: str | None, *, asked_at: float, now: float
) -> Write:
    """A reconciler's answer: the result it found, or None for "not applied"."""
    if data is not None:
        steps = [verdict_step(call, Verdict.APPLIED, BY_RECONCILER), success_output(state, call, data)]
        return Write(steps, operation.succeeded(now, BY_RECONCILER, output_seq=state.seq + len(steps)))
    if not operation.is_quiet(asked_at):
        return Write([verdict_step(call, Verdict.TOO_EARLY, BY_RECONCILER)])
    return Write([verdict_step(call, Verdict.NOT_APPLIED, BY_RECONCILER)], operation.failed(now, BY_RECONCILER))


def settled_elsewhere(state: State, call: Call, operation: Operation) -> Write:
    """An operator or a late result settled this call's unknown attempt."""
    if operation.status is OperationStatus.SUCCEEDED and operation.belongs_to(state.task_id, call.call_id):
        step = verdict_step(call, Verdict.APPLIED, operation.settled_by)
        return Write([step, success_output(state, call, operation.data)])
    # Another call can only have taken the operation over after this call's attempt was ruled out.
    verdict = operation.verdicts.get(call.attempt, Verdict.NOT_APPLIED)
    step = verdict_step(call, verdict, "operator")
    step.facts = {"by": "operator", "by_operator": True}
    if verdict is not Verdict.FAILED:
        return Write([step])
    message = "An operator confirmed that this operation did not take effect."
    return Write([step, refusal(state, call, CallError.TOOL_EXECUTION_FAILED, message)])
