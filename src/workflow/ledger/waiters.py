"""Wakes the tasks that wait on an operation.

A task that waits for its turn at another call's operation is woken only when that could change what it does. After a
failure only one is woken, since only one can make the next attempt. A lookalike's block is lifted only by a
failure.

A task that begins to wait marks the operation as watched, and any change to a watched operation marks it as changed.
The workers' sweep reads only those, so a task that waits costs nothing until there is news for it.
"""

from collections.abc import Mapping

from sqlalchemy import Connection, bindparam, case, func, literal_column, select, true

from workflow.common.codes import BlockReason, WaitReason
from workflow.database.queue import notify, requeue
from workflow.database.tables import operations, tasks
from workflow.ledger.operation import FAILED, SUCCEEDED
from workflow.ledger.storage import HAS_CHANGED, WATCHED

# Bounds one sweep's hold on the database.
_OPERATIONS_IN_A_SWEEP = 500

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
# The number is spelled out, so that the partial index is used.
CHANGED = select(operations.c.id).where(operations.c.watched == literal_column(str(HAS_CHANGED)))
WITH_NEWS = _WAITING.where(tasks.c.operation_id.in_(CHANGED.correlate(None)), HAS_NEWS)
_IS_UNCHANGED = operations.c.version == bindparam("seen")
_WATCH = (
    operations.update()
    .where(operations.c.id == bindparam("operation_id"))
    .values(watched=case((_IS_UNCHANGED, func.coalesce(operations.c.watched, WATCHED)), else_=HAS_CHANGED))
    .returning(operations.c.version)
)


def wake(connection: Connection, operation_id: str) -> list[str]:
    """Queue the tasks for which an operation has news, and return their ids.

    Call it in the transaction that changes the operation.
    """
    waiting = _WAITING.where(tasks.c.operation_id == operation_id)
    woken = requeue(connection, waiting.where(_FOR_ALL)) + requeue(connection, waiting.where(_FOR_ONE).limit(1))
    return _notify_if_any(connection, woken)


def wake_if_changed(connection: Connection, task_id: str, operation_id: str, version: int | None) -> list[str]:
    """Mark an operation as watched by a task that has just begun to wait on it.

    The task is queued if the change that it waits for has been made since it read `version`.
    """
    if connection.scalar(_WATCH, {"operation_id": operation_id, "seen": version}) == version:
        return []
    return _notify_if_any(connection, requeue(connection, _WAITING.where(tasks.c.id == task_id, _FOR_ALL)))


def wake_owner(connection: Connection, task_id: str) -> list[str]:
    """Queue a task that sleeps or awaits a delivery, whichever operation its row names.

    A row names only one, and a task with detached calls may be waiting for any of several.
    """
    waits = tasks.c.code.in_([WaitReason.DELIVERY.value, WaitReason.SLEEP.value])
    return _notify_if_any(connection, requeue(connection, select(tasks.c.id).where(tasks.c.id == task_id, waits)))


def wake_owner_if_changed(connection: Connection, task_id: str, versions: Mapping[str, int]) -> list[str]:
    """As `wake_if_changed`, for the pending operations that the task's row does not name."""
    held = select(operations.c.id, operations.c.version).where(operations.c.id.in_(list(versions)))
    found = connection.execute(held.order_by(operations.c.id).with_for_update(read=True)).all()
    return wake_owner(connection, task_id) if any(versions[id] != version for id, version in found) else []


def wake_all(connection: Connection) -> list[str]:
    """Queue the tasks for which any changed operation has news, and return their ids.

    This makes up for a task that was woken for its turn, and was then cancelled or had no worker.
    """
    changed = connection.scalars(CHANGED.limit(_OPERATIONS_IN_A_SWEEP).with_for_update(skip_locked=True)).all()
    if not changed:
        return []
    waiting = _WAITING.where(tasks.c.operation_id.in_(changed))
    in_line = waiting.where(_FOR_ONE).with_only_columns(func.min(tasks.c.id))
    firsts = connection.execute(in_line.group_by(tasks.c.operation_id, tasks.c.agent)).scalars().all()
    woken = requeue(connection, waiting.where(_FOR_ALL))
    for task_id in firsts:
        woken += requeue(connection, _WAITING.where(tasks.c.id == task_id, _FOR_ONE))
    # A task whose row was locked has been skipped, and keeps its operation marked.
    unfinished = set(connection.scalars(waiting.where(HAS_NEWS).with_only_columns(tasks.c.operation_id).distinct()))
    done = operations.c.id.in_([id for id in changed if id not in unfinished])
    connection.execute(operations.update().where(done).values(watched=WATCHED))
    return _notify_if_any(connection, woken)


def _notify_if_any(connection: Connection, woken: list[str]) -> list[str]:
    if woken:
        notify(connection)
    return woken
