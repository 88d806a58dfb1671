"""What a person may add to an approval or a denial, and what follows when nobody gives either in time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workflow.common.clock import Moment
from workflow.common.codes import BlockReason, CallError, Decision
from workflow.common.errors import DecisionRefused
from workflow.common.text import MASK, dumps
from workflow.log import steps
from workflow.log.steps import Step, changed
from workflow.loop import outcomes, wording
from workflow.loop.actions import Block, ToolTerms, Write
from workflow.loop.state import Call, State

# A few pages: it is a note to the model, and not a document.
MAX_DENIAL_CHARS = 10_000


class Amendment(NamedTuple):
    arguments: Mapping[str, Any] | None = None  # as plain JSON; they replace those of the same names
    message: str | None = None  # for the model


def steps_of(state: State, decided: steps.Decided, amendment: Amendment, now: float) -> list[Step]:
    """The steps that record a decision which `judge` has allowed. Raises DecisionRefused."""
    if (call := state.open_calls.get(decided.call_id or "")) is None:
        return [decided]
    if has_expired(state, now):
        raise DecisionRefused(
            f"The time to approve the call {call.call_id} has run out, so it is denied. "
            f"To carry the task on: workflow resume {state.task_id}"
        )
    if amendment.message:
        return [changed(decided, content=dumps({"told": amendment.message}))]
    if amendment.arguments is None or (edited := _edited(call, amendment.arguments)) == call.values:
        return [decided]
    asked = call.step.value()
    changes = {name: value for name, value in edited.items() if name not in asked or asked[name] != value}
    told = wording.EDITED.format(tool=call.tool, changes=dumps(changes)) if changes else None
    edit = steps.CallEdited(call_id=call.call_id, tool=call.tool, content=dumps(edited))
    # The operation that was planned is no longer the one that is approved.
    return [edit, changed(decided, operation_id=None, content=dumps({"told": told}))]


def _edited(call: Call, given: Mapping[str, Any]) -> dict[str, Any]:
    if call.hosted or call.attempt or not isinstance(call.values, dict):
        why = "is run by an MCP server" if call.hosted else "has been attempted, or has no arguments"
        raise DecisionRefused(f"The call {call.call_id} {why}, so it cannot be edited. Deny it with a message instead.")
    if MASK in dumps(given):
        raise DecisionRefused(f"The arguments hold {MASK}, which only stands for a value. Give just those that change.")
    # A mistyped name would otherwise stay in the call, and no later edit could fit.
    added = _added_by_misfit(call)
    withdrawn = {name for name, value in given.items() if value is None and name in added}
    return {name: value for name, value in (call.values | dict(given)).items() if name not in withdrawn}


def _added_by_misfit(call: Call) -> list[str]:
    """The names that the model never gave, in an edit that could not be planned."""
    return [name for name in call.values if name not in call.step.value()] if call.edit and not call.plan else []


def ask_again(call: Call, tool: ToolTerms, misfit: str, now: Moment) -> Block:
    why = f"The edited arguments do not fit {call.tool}: {misfit}"
    if _added_by_misfit(call):
        why += ". To take back a name that an edit added, give it as null."
    return ask(call, tool, why, now)


def has_expired(state: State, now: float) -> bool:
    """Whether the task is blocked on an approval whose time has run out."""
    halt = state.halt
    return isinstance(halt, steps.Blocked) and halt.until is not None and now >= halt.until


def ask(call: Call, tool: ToolTerms, why: str, now: Moment) -> Block:
    """The time to approve counts from when a person was first asked."""
    until = call.approve_by or (tool.approval_timeout and round(now.at + tool.approval_timeout, 3))
    return Block(BlockReason.APPROVAL, why, call, until=until)


def expired(state: State, call: Call) -> Write:
    message = "Nobody approved this call in time."
    denied = steps.Decided(action=Decision.DENY, call_id=call.call_id, operation_id=call.operation_id, message=message)
    return Write([denied, *outcomes.refusal(state, call, CallError.APPROVAL_DENIED, message).steps])
