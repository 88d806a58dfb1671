"""The next action for an undo, and for a call whose operation has one.

An undo is an operation of its own. It starts only for a success, and while it is unsettled that success is given to
nobody.
"""

from workflow.common.clock import Moment
from workflow.common.codes import BlockReason, CallError, WaitReason
from workflow.features.restores import careful
from workflow.ledger.operation import NO_TASK, PENDING, SUCCEEDED, Operation
from workflow.loop import outcomes
from workflow.loop.actions import Block, Look, Observed, Plan, ToolTerms, Wait, Write
from workflow.loop.call_rules import pending
from workflow.loop.redo import was_made_before
from workflow.loop.state import Call, State


def before_replay(
    state: State, call: Call, tool: ToolTerms, operation: Operation, now: Moment, observed: Observed
) -> Look | Plan | Wait | Block | Write | None:
    """None if the success still stands."""
    if call.plan and call.plan.undoes:
        if call.step.undoes or not careful.may_be_outdated(operation, observed):
            return None
        return careful.unsure(
            call, f"that what {call.tool} undid was done again", "cancel the task and submit a new one"
        )
    if operation.undo_id and operation.undo_id not in observed.operations:
        return Look(operation.undo_id)
    undo = observed.operations[operation.undo_id] if operation.undo_id else None
    if undo and undo.unsettled:
        return _until_settled(state, call, undo, now)
    if undo is None or undo.status is not SUCCEEDED:
        is_unsure = tool.has_undo and careful.may_be_outdated(operation, observed)
        return careful.unsure(call, f"that {call.tool} was undone") if is_unsure else None
    if call.attempt:  # which binds it to this operation
        return outcomes.refusal(state, call, CallError.TOOL_EXECUTION_FAILED, "The tool failed and did nothing.")
    if was_made_before(state, operation.id):
        message = "This was carried out before, and has been undone since. It is not done again."
        return outcomes.refusal(state, call, CallError.SIDE_EFFECTS_CLOSED, message)
    return Plan(call, tool, is_undone=True)


def before_undo(
    state: State, call: Call, tool: ToolTerms, target: Operation | None, now: Moment, observed: Observed
) -> Wait | Block | Write | None:
    """None if the undo may start."""
    subject = state.submitted.about[0] if state.submitted and state.submitted.about else None
    is_given_up = target is not None and target.status is SUCCEEDED and target.id not in observed.shared
    if call.step.undoes and target and target.task_id not in (subject, NO_TASK) and not is_given_up:
        message = f"Operation {target.id} is that of task {target.task_id}, so it stays."
        return outcomes.refusal(state, call, CallError.NOTHING_TO_UNDO, message)
    if target and target.unsettled:
        return _until_settled(state, call, target, now)
    if target is None or target.status is not SUCCEEDED:
        if tool.policy.effect.can_be_unknown and careful.may_be_outdated(target, observed):
            return careful.unsure(call, f"the effect that {call.tool} would undo")
        message = "No operation with this key has taken effect, so there is nothing to undo. Nothing was run."
        return outcomes.refusal(state, call, CallError.NOTHING_TO_UNDO, message)
    if call.step.undoes and target.id in observed.shared:
        message = f"Another task was given the result of operation {target.id}, so it stays."
        return outcomes.refusal(state, call, CallError.STILL_IN_USE, message)
    return None


def _until_settled(state: State, call: Call, other: Operation, now: Moment) -> Wait | Block | Write:
    if other.task_id == NO_TASK:  # so no task will settle it
        message = (
            f"The log was rewound, and nobody knows if a forgotten attempt of {other.tool} took effect. "
            "If it did, put it back with `recover --from`. Otherwise run a task that makes that call, which settles it."
        )
        return Block(BlockReason.OUTCOME_UNKNOWN, message, call, other)
    if not other.abandoned:
        return Wait(WaitReason.OPERATION, None, call, other)
    if other.status is PENDING:
        return pending.for_pending(state, call, other, now)
    message = f"{other.tool} was cut off in task {other.task_id}, which has ended, so nobody knows if it took effect."
    return Block(BlockReason.OUTCOME_UNKNOWN, message, call, other)
