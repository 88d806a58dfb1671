"""Careful mode: after a restore, an operation is unknown until someone has looked for it.

The doubt is recorded as an attempt that entered no tool, so the usual rules for an unknown outcome settle it.
"""

from typing import Any

from workflow.common.clock import Moment
from workflow.common.codes import AttemptOutcome, BlockReason
from workflow.ledger.operation import LONG_AGO, NO_TASK, Doubt, Operation, Rewind, Start, must, transition
from workflow.ledger.policy import Policy
from workflow.log import steps
from workflow.loop.actions import Attempt, Block, Observed, ToolTerms, Write
from workflow.loop.outcomes import key_text, of_call
from workflow.loop.state import Call, State


def reason_to_doubt(operation: Operation | None, policy: Policy, observed: Observed) -> Rewind | None:
    """None for a transactional tool, whose writes went back with the log."""
    rewind = observed.careful
    if operation and operation.unsettled and operation.task_id == NO_TASK:
        return rewind or Rewind(0, LONG_AGO)
    is_doubted = rewind and operation and operation.doubted[0] == rewind.epoch
    return rewind if policy.effect.can_be_unknown and not is_doubted else None


def may_be_outdated(operation: Operation | None, observed: Observed) -> bool:
    """Whether all that is known of it dates from the backup: it has since been neither looked for nor put back."""
    if observed.careful is None or operation is None:
        return observed.careful is not None
    is_current = operation.task_id == NO_TASK or operation.doubted[0] == observed.careful.epoch
    return operation.policy.effect.can_be_unknown and not is_current


def unsure(call: Call, forgotten: str, then: str = "retry the task") -> Block:
    """No operation is in doubt that a reconciler could be asked about."""
    message = (
        f"The log was rewound, and may have forgotten {forgotten}. If so, put that back with `recover --from`, "
        f"and {then}. If not, retry it after `recover --finish`."
    )
    return Block(BlockReason.OUTCOME_UNKNOWN, message, call)


def doubted(
    state: State, attempt: Attempt, rewind: Rewind, before: Operation, sensitive: str | None, now: Moment
) -> Write:
    call, tool = attempt.call, attempt.tool
    # With a scope, the lost call's operation may have had another id, which the reconciler would not look for.
    findable = tool.has_reconciler and tool.has_shared_key
    shown = (key_text(call), call.plan.digest if call.plan else None, sensitive)
    start = Start(state.task_id, call.call_id, attempt.policy, None, "", findable, *shown)
    operation = must(transition(before, Doubt(start, rewind), now))
    fields: dict[str, Any] = of_call(call) | {"attempt": operation.attempt}
    started = steps.ToolStarted(**fields, deadline=round(now.at, 3))
    return Write([started, steps.ToolFinished(**fields, outcome=AttemptOutcome.FORGOTTEN)], operation)


def doubted_further(operation: Operation, tool: ToolTerms, rewind: Rewind, now: Moment) -> Write:
    """An attempt that was unsettled in the backup may have been ruled out since, and followed by another."""
    start = Start(operation.task_id, operation.call_id, tool.policy, has_reconciler=tool.has_reconciler)
    return Write([], must(transition(operation, Doubt(start, rewind), now)))
