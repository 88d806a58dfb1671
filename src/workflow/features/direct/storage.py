"""Finds the tasks of direct calls that are made again before they have ended."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, select, text

from workflow.common.codes import BlockReason, Decision, Status
from workflow.database.tables import operations
from workflow.ledger.operation import SUCCEEDED
from workflow.log.steps import Blocked, Decided
from workflow.store.tasks import TaskRow, read_rows, read_steps

# The condition is spelled as in the index `workflow_tasks_open_calls`.
_OPEN_CALLS = text(
    "SELECT id FROM workflow_tasks WHERE fingerprint IN :fingerprints AND role = 'call' AND finished_at IS NULL"
).bindparams(bindparam("fingerprints", expanding=True))


def open_calls(connection: Connection, fingerprints: Sequence[str]) -> dict[str, TaskRow]:
    """One for each fingerprint that has any: the oldest that can go on, or else the oldest that is blocked."""
    ids = connection.execute(_OPEN_CALLS, {"fingerprints": fingerprints}).scalars().all()
    if not ids:
        return {}
    overtaken = _overtaken(connection, ids)
    rows = [row for row in read_rows(connection, ids).values() if row.id not in overtaken]
    rows.sort(key=lambda row: (row.status == Status.BLOCKED, row.created_at, row.id), reverse=True)
    return {row.fingerprint: row for row in rows}


def _overtaken(connection: Connection, ids: Sequence[str]) -> set[str]:
    """Those that await approval, or were denied it, for what another task has done since. A new call replays that."""
    unapproved = {
        id: last.operation_id
        for id, (*_, last) in read_steps(connection, ids).items()
        if (isinstance(last, Blocked) and last.reason is BlockReason.APPROVAL)
        or (isinstance(last, Decided) and last.action is Decision.DENY)
    }
    if not unapproved:
        return set()
    asked_for = operations.c.id.in_(unapproved.values())
    done = set(connection.scalars(select(operations.c.id).where(asked_for, operations.c.status == SUCCEEDED.value)))
    return {id for id, operation_id in unapproved.items() if operation_id in done}
