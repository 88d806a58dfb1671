"""What a follow-up's model is told of the calls that its parent ended without answering."""

from collections.abc import Mapping

from workflow.core.codes import CallError
from workflow.ledger import envelope
from workflow.ledger.operation import SUCCEEDED, Operation
from workflow.loop import wording
from workflow.loop.state import Call, State


def left_open(parent: State, operations: Mapping[str, Operation | None]) -> dict[str, str]:
    """An envelope for each call. `operations` has those that the parent started, as they stand now.

    No result is copied, since erasing the parent would leave the copy behind.
    """
    return {
        call.call_id: _envelope(call, operations.get(call.operation_id or ""), parent)
        for call in parent.open_calls.values()
        if not call.hosted
    }


def _envelope(call: Call, operation: Operation | None, parent: State) -> str:
    named = call.call_id if parent.names_calls else None
    code, message = CallError.TOOL_EXECUTION_FAILED, wording.CUT_OFF if call.attempt else wording.NOT_STARTED
    if call.attempt and operation and operation.status is SUCCEEDED:
        return envelope.success(envelope.unavailable("came after its task had ended"), call_id=named)
    if call.attempt and call.operation_id and (operation is None or operation.unsettled):
        code, message = CallError.OUTCOME_UNKNOWN, wording.STILL_UNKNOWN
    return envelope.failure(code, message, code.retryable, call_id=named)
