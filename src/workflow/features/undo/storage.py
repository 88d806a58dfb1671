"""What keeps an undo and a replay of the same operation apart, and which operation a key has now.

A replay is stored only if its operation is still at the version that was read, and each start of an undo raises that
version. So either the undo finds that another task was given the result, or that task finds the undo.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select, text

from workflow.common.clock import Moment
from workflow.database.tables import operations
from workflow.ledger.identity import generation_id
from workflow.ledger.operation import FAILED, SUCCEEDED, Operation
from workflow.ledger.storage import Stale, read_operation
from workflow.loop.redo import place_in_row, redos_start_with

# The event, among those of an operation's own task, that stands for a replay whose steps were pruned.
PRUNE_COPY = "prune_copy"

# A task gives up what it made or was given once an undo is asked for, of itself or of a task above it.
_HAS_GIVEN_UP = """EXISTS (
    WITH RECURSIVE line(id) AS (
        SELECT {task}
        UNION ALL SELECT t.caller_id FROM workflow_tasks t JOIN line ON t.id = line.id WHERE t.role = 'child'
    )
    SELECT 1 FROM line JOIN workflow_tasks u ON u.caller_id = line.id WHERE u.role = 'undo' AND u.status <> 'cancelled'
)"""
_STILL_IN_USE = text(f"""
    SELECT 1 FROM workflow_steps p JOIN workflow_steps o ON o.task_id = p.task_id AND o.seq > p.seq
    WHERE p.operation_id = :id AND p.kind = 'tool_planned' AND p.task_id <> :owner
        AND o.operation_id = p.operation_id AND o.kind = 'function_call_output' AND o.status = 'replayed'
        AND NOT {_HAS_GIVEN_UP.format(task="p.task_id")}
        AND (substr(p.task_id, 1, length(:redos)) <> :redos
            OR EXISTS (SELECT 1 FROM workflow_tasks t WHERE t.id = p.task_id AND t.finished_at IS NULL))
    UNION ALL SELECT 1 FROM workflow_events WHERE operation_id = :id AND action = '{PRUNE_COPY}'
    UNION ALL SELECT 1 FROM workflow_tasks o WHERE o.id = :owner AND NOT {_HAS_GIVEN_UP.format(task="o.id")}
    LIMIT 1
""")


class Reliance(NamedTuple):
    """A success that a commit depends on: to replay it, or to start its undo."""

    task_id: str
    read: Operation
    marked: Operation | None = None  # its next version, for an undo
    unless_shared: bool = False


def is_shared(connection: Connection, operation: Operation) -> bool:
    """Whether a task that made it or was given it still counts on it. A finished redo of the same row does not."""
    redos = redos_start_with(place_in_row(operation.task_id or "")[0])
    values = {"id": operation.id, "owner": operation.task_id, "redos": redos}
    return connection.scalar(_STILL_IN_USE, values) is not None


def rely_on(connection: Connection, reliances: Sequence[Reliance], changing: Collection[str]) -> None:
    """Raises Stale. The operations that the commit is `changing` are locked too, so that all are locked in order."""
    ids = sorted({*changing, *(each.read.id for each in reliances)})
    rows = select(operations.c.id, operations.c.version).where(operations.c.id.in_(ids)).order_by(operations.c.id)
    versions = {row.id: row.version for row in connection.execute(rows.with_for_update())}
    if any(versions.get(each.read.id) != each.read.version for each in reliances):
        raise Stale
    for task_id, read, marked, unless_shared in reliances:
        if marked is None:
            continue
        has_rival = any(each.read.id == read.id and each.task_id != task_id for each in reliances)
        if has_rival or (unless_shared and is_shared(connection, read)):
            raise Stale
        # Only these two, since an erasure or a new mask may have changed what is shown, and not the version.
        row = operations.update().where(operations.c.id == read.id)
        connection.execute(row.values(version=marked.version, undo_id=marked.undo_id))


def present_operation(connection: Connection, first_id: str, now: Moment) -> Operation | None:
    """The operation that a call with this key would meet. None if its next attempt would be a new operation's first."""
    latest = read_operation(connection, generation_id(first_id, latest_generation(connection, first_id)), now)
    undo = read_operation(connection, latest.undo_id, now) if latest and latest.undo_id else None
    return None if undo and undo.status is SUCCEEDED else latest


def latest_generation(connection: Connection, first_id: str, *, unless_failed: bool = False) -> int:
    """The last that has a row, or 0. Each needs the one before it, so a search by halves finds it."""

    def status(generation: int) -> str | None:
        row = select(operations.c.status).where(operations.c.id == generation_id(first_id, generation))
        found: str | None = connection.scalar(row)
        return found

    stored, missing = 0, 1
    while status(missing):
        stored, missing = missing, missing * 2
    while missing - stored > 1:
        middle = (stored + missing) // 2
        stored, missing = (middle, missing) if status(middle) else (stored, middle)
    return stored - 1 if stored and unless_failed and status(stored) == FAILED else stored
