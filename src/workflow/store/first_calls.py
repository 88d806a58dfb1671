"""What a replay must know of the call that carried an operation out, where sensitive values are involved."""

from typing import NamedTuple

from sqlalchemy import Connection, select

from workflow.database.tables import steps
from workflow.ledger import envelope
from workflow.ledger.operation import Operation
from workflow.log.codec import Kind
from workflow.store.arguments import AS_RUN


class FirstCall(NamedTuple):
    arguments: str | None  # None once erased
    masked_result: str | None


def read_first_call(connection: Connection, operation: Operation) -> FirstCall:
    of_call = select(steps.c.kind, AS_RUN, steps.c.masked).where(
        steps.c.task_id == operation.task_id,
        steps.c.call_id == operation.call_id,
        steps.c.kind.in_([Kind.FUNCTION_CALL.value, Kind.FUNCTION_CALL_OUTPUT.value]),
    )
    found = {row.kind: row for row in connection.execute(of_call).all()}
    call, output = found.get(Kind.FUNCTION_CALL), found.get(Kind.FUNCTION_CALL_OUTPUT)
    in_step = envelope.data_of(output.masked) if operation.result.output_seq and output and output.masked else None
    return FirstCall(call.content if call else None, in_step or operation.result.masked)
