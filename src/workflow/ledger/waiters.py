"""Wakes the tasks that wait on an operation.

A task that waits for its turn at another call's operation is woken only when that could change what it does. After a
failure only one is woken, since only one can make the next attempt. A lookalike's block is lifted only by a
failure.
"""

from sqlalchemy import Connection, bindparam, case, func, select, true

from workflow.core.codes import BlockReason, WaitReason
from workflow.database.queue import notify, requeue
from workflow.database.tables import operations, tasks
from workflow.ledger.operation import FAILED, SUCCEEDED

_CHANGED = operations.c.version != tasks.c.operation_version
_IN_LINE = func.coalesce(tasks.c.code, "") == WaitReason.OPERATION.value
_FOR_ALL = _CHANGED & case(
    (_IN_LINE, (operations.c.status == SUCCEEDED.value) | (operations.c.abandoned == 1)),
    (tasks.c.code == BlockReason.LOOKALIKE.value, operations.c.status == FAILED.value),
    else_=true(),
)
_FOR_ONE = _IN_LINE & (operations.c.status == FAILED.value)
# Whether the task, joined to the operation that it waits on, is about to be woken.
HAS_NEWS = _FOR_ALL | _FOR_ONE

_WAITING = (
    select(tasks.c.id)
    .join(operations, operations.c.id == tasks.c.operation_id)
    .where(tasks.c.operation_id.is_not(None))
)
WITH_NEWS = _WAITING.where(HAS_NEWS)
_HOLD = select(operations.c.id).where(operations.c.id == bindparam("id")).with_for_update(read=True)


def wake(connection: Connection, operation_id: str) -> list[str]:
    """Call it in the transaction that changes the operation. Returns the tasks that it made due."""
    waiting = _WAITING.where(tasks.c.operation_id == operation_id)
    woken = requeue(connection, waiting.where(_FOR_ALL)) + requeue(connection, waiting.where(_FOR_ONE).limit(1))
    return _announced(connection, woken)


def wake_if_changed(connection: Connection, task_id: str, operation_id: str) -> list[str]:
    """For a task that has just begun to wait: the change that it waits for may have been made since it looked."""
    connection.execute(_HOLD, {"id": operation_id}).all()
    return _announced(connection, requeue(connection, _WAITING.where(tasks.c.id == task_id, _FOR_ALL)))


def wake_all(connection: Connection) -> list[str]:
    """Catches up on every operation. A task that was woken for its turn may have been cancelled, or have no worker."""
    in_line = _WAITING.where(_FOR_ONE).with_only_columns(func.min(tasks.c.id))
    firsts = connection.execute(in_line.group_by(tasks.c.operation_id, tasks.c.agent)).scalars().all()
    woken = requeue(connection, _WAITING.where(_FOR_ALL))
    for task_id in firsts:
        woken += requeue(connection, _WAITING.where(tasks.c.id == task_id, _FOR_ONE))
    return _announced(connection, woken)


def _announced(connection: Connection, woken: list[str]) -> list[str]:
    if woken:
        notify(connection)
    return woken
