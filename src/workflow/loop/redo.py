"""What keeps a redo, which asks the model again for a row of a batch, from repeating a side effect.

A key names one operation in every task, so the ledger needs no help with it. But a tool with a scope would have new
operations in a new task. So a redo is submitted with an account of what the row's earlier tasks did, and such a call
is given one of their operations. The ledger then replays it, or refuses it for having other arguments.
"""

import re
from collections.abc import Callable, Collection, Sequence

from workflow.common.codes import AttemptOutcome
from workflow.common.text import Json
from workflow.log import steps
from workflow.loop.state import Call, State

# The account's key in the content of the task's first step, with which it is erased.
REDO = "redo"
_REDO_ID = re.compile(r"(.+)\.redo-([1-9][0-9]*)")


def redos_start_with(row_id: str) -> str:
    return f"{row_id}.redo-"


def redo_id(row_id: str, number: int) -> str:
    """Number 0 is the row's first task."""
    return f"{redos_start_with(row_id)}{number}" if number else row_id


def place_in_row(task_id: str) -> tuple[str, int]:
    """What `redo_id` was given."""
    found = _REDO_ID.fullmatch(task_id)
    return (found[1], int(found[2])) if found else (task_id, 0)


def account_of(
    earlier: Sequence[tuple[State, Sequence[steps.Step]]], deployed: Collection[str], *, has_children: bool
) -> Json:
    """`deployed` has the names that today's tools record their operations under."""
    made: dict[str, list[str]] = {}
    untraceable = False
    for state, stored in earlier:
        # What an MCP server did has no operation that a call could be given.
        untraceable |= any(isinstance(step, steps.RequestSent) and step.operation_id for step in stored)
        # A request that was sent and never answered has failed, so the ledger would let it be sent again.
        finished = (step for step in stored if isinstance(step, steps.ToolFinished))
        sent = (state.calls[step.call_id] for step in finished if step.outcome is AttemptOutcome.PENDING)
        untraceable |= any(call.operation_id and not _may_have_acted(call) for call in sent)
        for call in state.calls.values():
            if call.plan and call.operation_id and _may_have_acted(call):
                name = call.recorded_as
                made.setdefault(call.operation_id, [name, call.operation_id, call.arguments])
                untraceable |= name not in deployed  # it may be here under another name
                # The same calls again would undo what was done since, and then do that anew.
                untraceable |= call.plan.undoes is not None
    # A child task has no account, and could do again what the row did, or the redo what a child did.
    return {"operations": list(made.values()), "closed": untraceable or (has_children and bool(made))}


def is_closed(submission: Json) -> bool:
    """Whether the task is a redo in which no side effect may start."""
    return bool(submission.get(REDO, {}).get("closed"))


def was_made_before(state: State, operation_id: str) -> bool:
    """Whether the task is a redo, and the operation is one of its row's."""
    return any(id == operation_id for _, id, _ in state.submission.get(REDO, {}).get("operations", ()))


def earlier_operation(
    state: State, call: Call, name: str, derived: str, *, scoped: bool, is_same: Callable[[str], bool]
) -> str | None:
    """The operation that a redo's call stands for, if it is not to have the one that was `derived` for it.

    `is_same` says whether the call has the given arguments.
    """
    account = state.submission.get(REDO, {}).get("operations", ())
    made = {id: arguments for tool, id, arguments in account if tool == name}
    if not made or derived in made:
        return None
    taken = {other.operation_id for other in state.calls.values() if other is not call}
    same = sorted((id for id, arguments in made.items() if is_same(arguments)), key=taken.__contains__)
    # A mail that is worded anew is still a second mail.
    return next(iter(same or (made if scoped else ())), None)


def _may_have_acted(call: Call) -> bool:
    if isinstance(call.output, steps.FunctionCallOutput):
        return call.output.status is not steps.OutputStatus.ERROR
    return call.is_running or call.in_doubt
