"""Tasks that other tasks start: children, undos and notices.

Each has an id that follows from what started it, and is stored in the same commit, so a crash never makes a second.
An undo and a notice have no model. The engine makes their calls, which then go through the ledger like any others.
"""

from dataclasses import asdict

from workflow.common.codes import CallError, Failure, Role, Status
from workflow.common.errors import ToolError
from workflow.common.text import brief, dumps
from workflow.features.direct.program import next_for_direct_call
from workflow.ledger.identity import fingerprint
from workflow.ledger.waits import error_json
from workflow.log import steps
from workflow.log.steps import Limits
from workflow.loop.actions import ListUndos, Write
from workflow.loop.outcomes import of_call
from workflow.loop.state import Call, State
from workflow.loop.task import Task

# Bounds what one task can set going. A larger job is a batch.
MAX_CHILDREN = 1000
# A child's share of a budget that is all but spent.
_LEAST_DOLLARS, _LEAST_SECONDS = 1e-9, 0.001
# These leave nothing for a retry to do.
_KEPT = (CallError.NOTHING_TO_UNDO, CallError.STILL_IN_USE)


def id_of(role: Role, *cause: object) -> str:
    return f"{role}_{fingerprint(cause, 32)}"


def child_id(operation_id: str | None, state: State) -> str:
    """The task that carries out one of this task's operations."""
    return id_of(Role.UNDO if state.has_no_model else Role.CHILD, operation_id)


def without_model(subject: State, role: Role, agent: str, notifies: str | None = None) -> steps.Submitted:
    """The first step of an undo of `subject`, or of a notice about it as it stands."""
    first, given = subject.submitted, subject.submission
    what = f"Task {subject.task_id} is {subject.status}." if notifies else f"Undo task {subject.task_id}."
    return steps.Submitted(
        agent=agent,
        limits=Limits(1, 0),
        tenant=subject.tenant,
        sensitive=subject.sensitive or None,
        mask=first.mask if first else None,
        caller=subject.task_id,
        role=role,
        about=(subject.task_id, subject.seq),
        notifies=notifies,
        on_blocked=first.on_blocked if first and not notifies else None,
        content=dumps({"input": what} | {name: given[name] for name in ("context", "metadata") if name in given}),
    )


def share_of(parent: State, own: Limits, siblings: int, now: float) -> Limits:
    """A child's limits. Children that run side by side divide what is left of their parent's budgets."""
    limits = parent.limits
    if limits.token_budget is not None:
        left = limits.token_budget - (parent.input_tokens + parent.output_tokens - parent.tokens_before)
        own = own._replace(token_budget=min(max(left // siblings, 1), own.token_budget or limits.token_budget))
    if limits.cost_budget is not None:
        dollars = max((limits.cost_budget - (parent.cost - parent.cost_before)) / siblings, _LEAST_DOLLARS)
        own = own._replace(cost_budget=min(dollars, own.cost_budget or dollars))
    if limits.deadline is not None:
        seconds = max((parent.started_at or now) + limits.deadline - now, _LEAST_SECONDS)
        own = own._replace(deadline=min(seconds, own.deadline or seconds))
    return own


def outcome_of(child: State) -> tuple[bool, str]:
    """Whether a child that has ended succeeded, and the JSON of the result or the error for its parent."""
    task = Task.of(child)
    errors = [{name: value for name, value in asdict(each).items() if name != "call_id"} for each in task.tool_errors]
    if child.status is Status.COMPLETED:
        return True, dumps({"answer": task.answer, "tool_errors": errors})
    why = f"failed with {task.error.code}: {task.error.message}" if task.error else "was cancelled."
    message = f"The task {why} What it had started may have taken effect."
    return False, error_json(
        ToolError(CallError.CHILD_FAILED, f"{message} Its tool errors: {dumps(errors)}" if errors else message)
    )


def child_ended(call: Call, child: State) -> steps.ChildEnded:
    errors = [asdict(each) for each in Task.of(child).tool_errors]
    return steps.ChildEnded(
        **of_call(call),
        child=child.task_id,
        status=child.status.value,
        tokens=(child.input_tokens, child.output_tokens, child.cached_tokens, child.reasoning_tokens),
        cost=None if child.unpriced else child.cost,
        tool_errors=child.tool_errors,
        content=dumps(errors),
    )


def next_without_model(state: State) -> Write | ListUndos:
    """For a task that has no open call."""
    if state.role is Role.CALL:
        return next_for_direct_call(state)
    if state.own_calls:
        return ending_of(state)
    if state.submitted and (tool := state.submitted.notifies):
        return Write([steps.FunctionCall(call_id=f"notice_{state.seq + 1}", tool=tool, turn=0, content="{}")])
    return ListUndos()


def ending_of(state: State) -> Write:
    outputs = [(call, call.output) for call in state.own_calls if isinstance(call.output, steps.FunctionCallOutput)]
    if failed := [output for _, output in outputs if output.code and output.code not in _KEPT]:
        message = " ".join(f"{output.tool} failed with {output.code}: {output.message}" for output in failed)
        return Write([steps.Failed(code=Failure.TOOL_FAILED, message=brief(message))])
    undone = [call.step.undoes for call, output in outputs if not output.code]
    kept = [call.step.undoes for call, output in outputs if output.code == CallError.STILL_IN_USE]
    answer = {"undone": undone, "still_in_use": kept} if state.role is Role.UNDO else "Notice given."
    return Write([steps.Completed(content=dumps({"answer": answer}))])
