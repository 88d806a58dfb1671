"""A stored call's arguments, context and result, for what compares them with a later call's."""

from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, func, literal_column, select

from workflow.common.text import Json, loads
from workflow.database.tables import steps
from workflow.ledger import envelope
from workflow.ledger.operation import Operation
from workflow.log.codec import Kind


def _as_run() -> ColumnElement[str]:
    """For the row of a call's step: its final arguments, which may be an edit's.

    It is the rule of `Call.arguments`, and of `final_arguments` in the views.
    """
    edits = steps.alias("edits")
    of_call = (edits.c.task_id == steps.c.task_id) & (edits.c.call_id == steps.c.call_id)
    is_edit = edits.c.kind == literal_column("'call_edited'")  # spelled out, so that the partial index is used
    last = select(edits.c.content).where(of_call, is_edit).order_by(edits.c.seq.desc()).limit(1).correlate(steps)
    return func.coalesce(last.scalar_subquery(), steps.c.content)


AS_RUN: ColumnElement[str] = _as_run().label("content")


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


def read_context(connection: Connection, task_id: str) -> Json | None:
    """The context that a task was submitted with. None if the task is erased, or not in the log."""
    content = connection.scalar(select(steps.c.content).where(steps.c.task_id == task_id, steps.c.seq == 1))
    return None if content is None else loads(content).get("context") or {}
