"""Finds the task of a direct call that is made again before it has ended."""

from sqlalchemy import Connection, text

from workflow.store.tasks import TaskRow, read_rows

# The condition is spelled as in the index `workflow_tasks_open_calls`.
_OPEN_CALL = text("""
    SELECT id FROM workflow_tasks WHERE fingerprint = :fingerprint AND role = 'call' AND finished_at IS NULL
    ORDER BY created_at, id LIMIT 1
""")


def open_call(connection: Connection, fingerprint: str) -> TaskRow | None:
    task_id = connection.execute(_OPEN_CALL, {"fingerprint": fingerprint}).scalar()
    return None if task_id is None else read_rows(connection, [task_id]).get(task_id)
