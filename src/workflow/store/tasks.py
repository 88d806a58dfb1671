"""Reads tasks and their steps."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, func, literal_column, select, tuple_

from workflow.core.codes import Status
from workflow.core.text import Json, loads
from workflow.database.tables import definitions, operations, steps, tasks
from workflow.log.steps import STORED_FIELDS, Kind, Step
from workflow.loop.fold import fold
from workflow.loop.state import State

# Keeps `IN` lists under every limit, and a page of logs small in memory.
PAGE = 200

_OF_TASKS = steps.c.task_id.in_(bindparam("ids", expanding=True))
_STEPS = select(steps.c.task_id, *(steps.c[name] for name in STORED_FIELDS)).where(_OF_TASKS)
_STEPS = _STEPS.order_by(steps.c.task_id, steps.c.seq)
_ROWS = select(tasks).where(tasks.c.id.in_(bindparam("ids", expanding=True)))


class TaskRow(NamedTuple):
    id: str
    agent: str
    fingerprint: str
    status: str
    token: int
    last_seq: int
    tool_errors: int
    created_at: float
    tenant: str | None
    parent_id: str | None
    code: str | None
    worker: str | None
    due_at: float | None
    operation_id: str | None
    operation_version: int | None
    finished_at: float | None
    erased_at: float | None

    @property
    def is_over(self) -> bool:
        """Finished, with no background response left to cancel."""
        return self.finished_at is not None and self.due_at is None and self.worker is None


@dataclass(frozen=True, slots=True)
class Log:
    """A task's row and steps, and the steps of the tasks that it follows up, the oldest first."""

    row: TaskRow
    steps: list[Step]
    ancestors: list[tuple[str, list[Step]]]

    def state(self, through_seq: int | None = None) -> State:
        parent = None
        for task_id, earlier in self.ancestors:
            parent = fold(task_id, earlier, parent)
        return fold(self.row.id, self.steps[:through_seq], parent)


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """Tasks that match all that is given."""

    statuses: Collection[Status] = ()
    agents: Collection[str] = ()
    tenant: str | None = None
    code: str | None = None  # of the failure, or the reason for a block or a wait
    created_before: float | None = None
    created_after: float | None = None
    unfinished: bool = False

    def conditions(self) -> list[ColumnElement[bool]]:
        found: list[ColumnElement[bool]] = []
        if self.statuses:
            found.append(tasks.c.status.in_([str(status) for status in self.statuses]))
        if self.agents:
            found.append(tasks.c.agent.in_(self.agents))
        if self.tenant is not None:
            found.append(tasks.c.tenant == self.tenant)
        if self.code is not None:
            found.append(tasks.c.code == self.code)
        if self.created_before is not None:
            found.append(tasks.c.created_at < self.created_before)
        if self.created_after is not None:
            found.append(tasks.c.created_at >= self.created_after)
        if self.unfinished:
            # A cancelled task may still have a background response to cancel.
            found.append(tasks.c.finished_at.is_(None) | tasks.c.due_at.is_not(None) | tasks.c.worker.is_not(None))
        return found


def read_rows(connection: Connection, ids: Sequence[str]) -> dict[str, TaskRow]:
    pages = (connection.execute(_ROWS, {"ids": ids[start : start + PAGE]}).all() for start in range(0, len(ids), PAGE))
    return {row.id: TaskRow(*row) for page in pages for row in page}


def lock_row(connection: Connection, task_id: str) -> TaskRow | None:
    row = connection.execute(select(tasks).where(tasks.c.id == task_id).with_for_update()).first()
    return TaskRow(*row) if row else None


def select_page(
    connection: Connection, selection: Selection, after: TaskRow | None, *, newest_first: bool = False
) -> list[TaskRow]:
    query, place = select(tasks).where(*selection.conditions()).limit(PAGE), (tasks.c.created_at, tasks.c.id)
    if after:
        last = (after.created_at, after.id)
        query = query.where(tuple_(*place) < last if newest_first else tuple_(*place) > last)
    query = query.order_by(*(column.desc() if newest_first else column for column in place))
    return [TaskRow(*row) for row in connection.execute(query).all()]


def count_by_status(connection: Connection, selection: Selection) -> dict[Status, int]:
    query = select(tasks.c.status, func.count()).where(*selection.conditions()).group_by(tasks.c.status)
    return {Status(status): count for status, count in connection.execute(query).all()}


def unknown_by_task(connection: Connection) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    unknown = select(operations.c.task_id, operations.c.id).where(operations.c.status == literal_column("'unknown'"))
    for task_id, operation_id in connection.execute(unknown.order_by(operations.c.started_at)).all():
        found.setdefault(task_id, []).append(operation_id)
    return found


def read_logs(connection: Connection, rows: Sequence[TaskRow], *, masked: bool = False) -> list[Log]:
    """Each log ends where its row says, so the two agree although they are not read in one transaction."""
    found = _read_steps(connection, [row.id for row in rows], masked)
    return [Log(row, found[row.id][: row.last_seq], _ancestors(connection, found[row.id], masked)) for row in rows]


def read_definition(connection: Connection, digest: str) -> Json:
    body: Json = loads(connection.execute(select(definitions.c.body).where(definitions.c.hash == digest)).scalar_one())
    return body


def _ancestors(connection: Connection, own: list[Step], masked: bool) -> list[tuple[str, list[Step]]]:
    chain = []
    while own and (parent := own[0].fact("parent")):
        parent_id, through_seq = parent
        own = _read_steps(connection, [parent_id], masked)[parent_id][:through_seq]
        chain.append((parent_id, own))
    return chain[::-1]


def _read_steps(connection: Connection, ids: list[str], masked: bool) -> dict[str, list[Step]]:
    found: dict[str, list[Step]] = {task_id: [] for task_id in ids}
    for start in range(0, len(ids), PAGE):
        for row in connection.execute(_STEPS, {"ids": ids[start : start + PAGE]}).all():
            found[row[0]].append(_step(row, masked))
    return found


def _step(row: Row[Any], masked: bool) -> Step:
    values: Sequence[Any] = row[1:]
    step = Step(*values)
    step.kind = Kind(step.kind)
    if step.facts is not None:
        step.facts = loads(str(step.facts))
    if masked and step.masked is not None:
        step.content = step.masked
    return step
