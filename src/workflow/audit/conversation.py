"""A thread's tasks in their order, and the tasks whose results they were given."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, select

from workflow.common.paging import in_pages
from workflow.database.tables import operations, tasks
from workflow.features.threads.threads import ThreadKey
from workflow.store.query import TaskQuery
from workflow.store.tasks import PAGE


def select_messages(
    connection: Connection, thread: ThreadKey, scope: TaskQuery, limit: int, edge: float | None, *, later: bool
) -> Sequence[str]:
    """The ids of the tasks next before the time `edge`, or next `later`, the nearest first. With no edge, the last."""
    at = tasks.c.created_at
    picked = thread.rows(*scope.conditions()).with_only_columns(tasks.c.id).order_by(at if later else at.desc())
    if edge is not None:
        picked = picked.where(at > edge if later else at < edge)
    return connection.scalars(picked.limit(limit)).all()


def read_status_and_task(connection: Connection, operation_ids: Collection[str]) -> dict[str, tuple[str, str]]:
    """The status and the task of each of these operations that has been started."""
    query = select(operations.c.id, operations.c.status, operations.c.task_id)
    pages = (connection.execute(query.where(operations.c.id.in_(page))) for page in in_pages(operation_ids, PAGE))
    return {id: (status, task_id) for page in pages for id, status, task_id in page}
