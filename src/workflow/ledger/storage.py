"""Reads operations, and takes the results that arrive after their driver has moved on."""

from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from workflow.core.codes import Verdict
from workflow.database import liveness
from workflow.database.tables import events, operations, steps
from workflow.ledger import envelope
from workflow.ledger.operation import BY_LATE_RESULT, Operation, OperationStatus
from workflow.ledger.policy import Effect
from workflow.store.appends import Stale, swap_operations

LATE_SUCCESS = "late_success"
RESOLVE = "resolve"
CONTRADICTION = "contradiction"

_holds_result = (steps.c.task_id == operations.c.task_id) & (steps.c.seq == operations.c.output_seq)
_WITH_OUTPUT = (
    select(operations, steps.c.content.label("output"))
    .outerjoin(steps, _holds_result)
    .where(operations.c.id == bindparam("id"))
)


class Late(NamedTuple):
    """The end of an attempt that its task's log does not hold."""

    operation_id: str
    task_id: str
    call_id: str
    attempt: int
    thread: str
    at: float
    quiet_at: float
    result: str | None  # None unless it succeeded
    masked_result: str | None


def read_operation(connection: Connection, operation_id: str, now: float) -> Operation | None:
    row = connection.execute(_WITH_OUTPUT, {"id": operation_id}).mappings().first()
    if row is None:
        return None
    values = {**row, "status": OperationStatus(row["status"]), "effect": Effect(row["effect"])}
    output = values.pop("output")
    operation = Operation(**values, data=envelope.data_of(output) if output else row["result"])
    resolved = select(events.c.attempt, events.c.status).where(
        events.c.operation_id == operation_id, events.c.action == RESOLVE
    )
    return operation._replace(
        alive=bool(operation.threads and liveness.live_workers(connection, now, operation.workers)),
        verdicts={attempt: Verdict(status) for attempt, status in connection.execute(resolved).all()},
    )


def lock_operation(connection: Connection, operation_id: str, now: float) -> Operation | None:
    connection.execute(select(operations.c.id).where(operations.c.id == operation_id).with_for_update()).all()
    return read_operation(connection, operation_id, now)


def store_operation(connection: Connection, operation: Operation) -> None:
    if not swap_operations(connection, [operation]):
        raise Stale


def record_late(connection: Connection, late: Late) -> None:
    """The one unfenced write. It touches the operation and never the task, which a sweep then wakes."""
    operation = lock_operation(connection, late.operation_id, late.at)
    if operation is None or late.thread not in operation.threads.split():
        return  # the attempt's own finish was stored after all, or its start never was
    ended = operation.thread_ended(late.attempt, late.quiet_at)
    if late.result is None or operation.status is OperationStatus.SUCCEEDED:
        store_operation(connection, ended._replace(version=ended.version + 1))
    else:
        settled = ended.succeeded(late.at, BY_LATE_RESULT, result=late.result, masked_result=late.masked_result)
        store_operation(connection, settled)
    if late.result is not None:
        contradicts = operation.contradicted_by(late.task_id, late.call_id, late.attempt)
        event = {"at": late.at, "actor": late.thread.partition(":")[2], "action": LATE_SUCCESS, "task_id": late.task_id}
        event |= {"operation_id": operation.id, "attempt": late.attempt, "content": late.result}
        event |= {"masked": late.masked_result, "status": CONTRADICTION if contradicts else Verdict.APPLIED.value}
        connection.execute(events.insert().values(event))
