"""The page's list of tasks. Steps are read only by key, masked and cut short."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from sqlalchemy import Connection, Row, func, select, tuple_

from workflow.audit.excerpts import PREVIEW_CHARS
from workflow.audit.stats import LAST_STEP
from workflow.database.tables import steps, tasks
from workflow.store.query import SHOWN_CONTENT, TaskQuery
from workflow.store.tasks import TaskRow

AnyRow: TypeAlias = "Row[*tuple[Any, ...]]"

_PLACE = (tasks.c.created_at, tasks.c.id)
_NEWEST_FIRST = [column.desc() for column in _PLACE]


def count_tasks(connection: Connection, query: TaskQuery) -> int:
    return connection.execute(select(func.count()).select_from(tasks).where(*query.conditions())).scalar_one()


def select_ids(
    connection: Connection, query: TaskQuery, limit: int, edge: TaskRow | None, *, newer: bool
) -> Sequence[str]:
    """The matching tasks that are next older, or next `newer`, than `edge`. So a page holds still as more are added."""
    picked = select(tasks.c.id).where(*query.conditions()).order_by(*(_PLACE if newer else _NEWEST_FIRST))
    if edge:
        place, last = tuple_(*_PLACE), (edge.created_at, edge.id)
        picked = picked.where(place > last if newer else place < last)
    return connection.scalars(picked.limit(limit)).all()


def read_listed(connection: Connection, ids: Sequence[str]) -> Sequence[AnyRow]:
    """Each task's row, with its last step's `kind`, `name`, `message` and `preview`, the newest first."""
    message = func.substr(steps.c.message, 1, PREVIEW_CHARS + 1).label("message")
    preview = func.substr(SHOWN_CONTENT, 1, PREVIEW_CHARS + 1).label("preview")
    query = select(tasks, steps.c.kind, steps.c.name, message, preview).outerjoin(steps, LAST_STEP)
    return connection.execute(query.where(tasks.c.id.in_(ids)).order_by(*_NEWEST_FIRST)).all()
