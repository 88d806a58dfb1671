"""The calls that a follow-up's parent ended without answering: what its model is told, and what if it asks again.

A tool with a scope would have a new operation in the new task. So a call that asks again for one whose outcome was
unknown is given that operation, and the ledger holds or replays it as it does for a key. One that may
be the same in other words is a lookalike, and a person decides.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from workflow.common.codes import FINISHED, CallError
from workflow.common.text import loads
from workflow.ledger import envelope
from workflow.ledger.identity import likeness
from workflow.ledger.operation import SUCCEEDED, Operation
from workflow.log import steps
from workflow.loop import wording
from workflow.loop.family import child_id
from workflow.loop.state import Call, State

# The key of `notes_of_undos` in the content of a follow-up's first step.
UNDO_NOTE = "undone"


def left_open(parent: State, operations: Mapping[str, Operation | None]) -> dict[str, str]:
    """An envelope for each call. `operations` has those that the parent started, as they stand now.

    No result is copied, since erasing the parent would leave the copy behind.
    """
    return {
        call.call_id: _envelope(call, operations.get(call.operation_id or ""), parent)
        for call in parent.open_calls.values()
        if not call.hosted
    }


def notes_of_undos(earlier: State, undos: Sequence[State]) -> list[str]:
    """An earlier task's history shows effects that the engine has reversed since."""
    undone = {call.step.undoes for undo in undos for call in undo.calls.values() if _says_it_happened(call)}
    targets = {
        f"{call.tool} ({call.step.wire_id or call.call_id})": child_id(id, earlier) if call.is_child else id
        for call in earlier.calls.values()
        if (id := call.operation_id)
    }
    calls = {wording.UNDONE: [call for call, target in targets.items() if target in undone]}
    if any(undo.status not in FINISHED for undo in undos):
        calls[wording.BEING_UNDONE] = [call for call, target in targets.items() if target not in undone]
    return [note.format(calls=", ".join(named)) for note, named in calls.items() if named]


def undo_note_in(stored: Sequence[steps.Step]) -> str:
    """What a follow-up with these steps was told of undos."""
    link = steps.link_of(stored)
    return (link.undone if isinstance(link, steps.Continued) else link and (link.value() or {}).get(UNDO_NOTE)) or ""


def left_unknown(parent: State, envelopes: Mapping[str, str]) -> dict[str, tuple[str, Call]]:
    """The value of `State.left_unknown` for a follow-up that was submitted with these `envelopes`."""
    unknown = _still_unknown(parent)
    for call in parent.open_calls.values():
        told = envelopes.get(call.call_id)
        # A child task is cancelled along with its caller.
        if told and call.operation_id and not call.is_child:  # noqa: SIM102
            if loads(told)["error"]["code"] == CallError.OUTCOME_UNKNOWN:
                unknown.setdefault(call.operation_id, (parent.task_id, call))
    return unknown


def is_unclaimed(state: State, call: Call, operation_id: str) -> bool:
    """Where each call is meant to be a new operation, only one of them can stand for one in `left_unknown`."""
    others = (other for other in state.calls.values() if other is not call and other.operation_id == operation_id)
    return all(other.output and not _says_it_happened(other) for other in others)


def may_be_reworded(state: State, call: Call, keys_elsewhere: Mapping[str, Any], *, scoped: bool) -> list[str]:
    """The operations in `left_unknown` that a call may be asking for in other words.

    `keys_elsewhere` has, by operation, what a key function that reads an id gives in that operation's own call.
    """
    if not state.left_unknown or call.operation_id in state.left_unknown:
        return []
    return [
        id
        for id, (_, made) in _still_unknown(state).items()
        if (scoped or id in keys_elsewhere)
        and _roughly(made, _key(made)) == _roughly(call, keys_elsewhere.get(id, _key(call)))
    ]


def ruled_on(parent: State) -> set[str]:
    """The value of `State.ruled_on` for a follow-up. Without it, a thread could ask about each message for ever."""
    return parent.ruled_on | {call.compared_with for call in parent.calls.values() if call.compared_with}


def _key(call: Call) -> Any:
    return call.plan and call.plan.value()


def _roughly(call: Call, key: Any) -> tuple[int, int]:
    """The same for calls of one tool whose keys are lookalikes, or which have none."""
    return likeness(call.recorded_as, None, key, None)


def _still_unknown(state: State) -> dict[str, tuple[str, Call]]:
    learnt = {call.operation_id for call in state.calls.values() if _says_it_happened(call)}
    return {id: made for id, made in state.left_unknown.items() if id not in learnt}


def _says_it_happened(call: Call) -> bool:
    output = call.output
    return isinstance(output, steps.FunctionCallOutput) and output.code in (None, CallError.OPERATION_CONFLICT)


def _envelope(call: Call, operation: Operation | None, parent: State) -> str:
    named = call.call_id if parent.names_calls else None
    code, message = CallError.TOOL_EXECUTION_FAILED, wording.CUT_OFF if call.attempt else wording.NOT_STARTED
    if call.attempt and operation and operation.status is SUCCEEDED:
        return envelope.success(envelope.unavailable("came after its task had ended"), call_id=named)
    if call.attempt and call.operation_id and (operation is None or operation.unsettled):
        code, message = CallError.OUTCOME_UNKNOWN, wording.STILL_UNKNOWN
    elif call.attempt and call.is_child:  # its operation fails with it, whatever it had done
        code, message = CallError.CHILD_FAILED, wording.CHILD_CUT_OFF
    return envelope.failure(code, message, code.retryable, call_id=named)
