"""The calls that a follow-up's parent ended without answering: what its model is told, and what if it asks again.

A tool with a scope would have a new operation in the new task. So a call that asks again for one whose outcome was
unknown is given that operation, and the ledger holds or replays it as it does for a key. One that may
be the same in other words is a lookalike, and a person decides.
"""

from collections.abc import Callable, Mapping, Sequence

from workflow.core.codes import FINISHED, CallError
from workflow.core.text import loads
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


def asked_again(
    state: State, call: Call, name: str, scope: str | None, is_same: Callable[[str, Call], bool]
) -> str | None:
    """The operation in `left_unknown` that a call stands for. `is_same` compares it with a call of an earlier task."""
    for id, (task_id, made) in state.left_unknown.items() if scope else ():
        if made.recorded_as == name and is_same(task_id, made):
            others = (other for other in state.calls.values() if other is not call and other.operation_id == id)
            if scope != "call" or all(other.output and not _says_it_happened(other) for other in others):
                return id
    return None


def may_be_reworded(state: State, call: Call) -> list[str]:
    """The operations in `left_unknown` that a call of a tool with a scope may be asking for in other words."""
    if not state.left_unknown or call.operation_id in state.left_unknown:
        return []
    unknown = _still_unknown(state).items()
    return [id for id, (_, made) in unknown if id not in state.ruled_on and _roughly(made) == _roughly(call)]


def ruled_on(parent: State) -> set[str]:
    """The value of `State.ruled_on` for a follow-up. Without it, a thread could ask about each message for ever."""
    judged = {_roughly(call) for call in parent.calls.values() if call.separate or call.same_as}
    return parent.ruled_on | {id for id, (_, made) in parent.left_unknown.items() if _roughly(made) in judged}


def _roughly(call: Call) -> tuple[int, int]:
    """The same for calls of one tool whose keys are lookalikes, or which have none."""
    return likeness(call.recorded_as, None, call.plan and call.plan.value(), None)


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
    return envelope.failure(code, message, code.retryable, call_id=named)
