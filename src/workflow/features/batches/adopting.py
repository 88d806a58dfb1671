"""Puts a file's unfinished tasks that are in no batch into the file's, so that its pause and its limits bind them.

Release 0.1.0 had no named batches, and only the file says which tasks are its rows.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from sqlalchemy import Connection

from workflow.database.store import Store
from workflow.database.tables import events, tasks
from workflow.store.tasks import TaskRow

# The event that stands for the batch that a task's first step does not name. Its status is the batch.
ADOPT = "adopt"


def adopt(store: Store, pages: Iterable[Sequence[TaskRow]], batch: str) -> None:
    for page in pages:
        if ids := sorted(row.id for row in page if row.batch is None and row.finished_at is None):
            event = {"at": store.clock.now(), "actor": store.writer.id, "action": ADOPT, "status": batch}
            store.write(partial(_adopt, ids=ids, batch=batch, event=event)).result()


def _adopt(connection: Connection, ids: Sequence[str], batch: str, event: dict[str, object]) -> None:
    is_free = tasks.c.id.in_(ids) & tasks.c.batch.is_(None) & tasks.c.finished_at.is_(None)
    connection.execute(tasks.select().where(is_free).order_by(tasks.c.id).with_for_update()).all()
    if taken := connection.scalars(tasks.update().where(is_free).values(batch=batch).returning(tasks.c.id)).all():
        connection.execute(events.insert(), [event | {"task_id": id} for id in taken])
