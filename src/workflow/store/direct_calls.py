"""Finds the tasks of direct calls that are made again before they have ended."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, text

from workflow.store.tasks import TaskRow, read_rows

# The condition is spelled as in the index `workflow_tasks_open_calls`.
_OPEN_CALLS = text(
    "SELECT id FROM workflow_tasks WHERE fingerprint IN :fingerprints AND role = 'call' AND finished_at IS NULL"
).bindparams(bindparam("fingerprints", expanding=True))


def open_calls(connection: Connection, fingerprints: Sequence[str]) -> dict[str, TaskRow]:
    """The oldest for each fingerprint that has one."""
    rows = read_rows(connection, connection.execute(_OPEN_CALLS, {"fingerprints": fingerprints}).scalars().all())
    return {row.fingerprint: row for row in sorted(rows.values(), key=lambda row: (row.created_at, row.id))[::-1]}
