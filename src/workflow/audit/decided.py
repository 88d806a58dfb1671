"""The decisions that were made after a person was shown something, and who made them."""

from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, func, null, select

from workflow.database.tables import events, named_batches, tasks
from workflow.features.batches.named_batches import pauses_after
from workflow.features.undo.decisions import UNDO
from workflow.log.codec import Kind
from workflow.store.query import TaskQuery
from workflow.store.tasks import Log

_MOST = 20


class Decided(NamedTuple):
    """One decision. Its texts are masked."""

    at: float
    by: str
    action: str  # the name of its command, or of another event
    verdict: str | None
    reason: str | None
    edited: str | None = None  # the arguments that were approved, if the person changed them
    task_id: str | None = None  # of an event, which may be another task's that has the same operation


def latest_event(connection: Connection, task_id: str, operation_id: str | None) -> int:
    """The id of the last event that `decided_since` would look at. 0 if there is none."""
    return connection.scalar(select(func.max(events.c.id)).where(_concerns(task_id, operation_id))) or 0


def decided_since(
    connection: Connection, log: Log, seq: int, operation_id: str | None, event_id: int | None
) -> list[Decided]:
    """What was decided about a task after its step `seq`, and about it or the operation after the event `event_id`."""
    found, steps = [], [] if log.row.prune_id else log.step_rows[seq - 1 :]  # a pruned task's name nobody
    for before, step in pairwise(steps):
        if step.kind == Kind.DECISION:
            edited = before.masked or before.content if before.kind == Kind.CALL_EDITED else None
            found.append(Decided(step.at, step.actor, step.name or "", None, step.message, edited))
    if event_id is not None:
        is_later = events.c.id > event_id
    elif operation_id and steps and steps[0].attempt:  # a worker's clock may be behind that of whoever decided
        is_later = events.c.attempt >= steps[0].attempt
    else:
        is_later = events.c.at >= (steps[0].at if steps else 0)
    return sorted([*found, *_events(connection, _concerns(log.row.id, operation_id) & is_later)], key=_time)[:_MOST]


class PauseState(NamedTuple):
    """Whether a batch is paused, and the last pause or unpause."""

    is_paused: bool
    event_id: int
    last: Decided | None


def read_pause(connection: Connection, batch: str, scope: TaskQuery) -> PauseState | None:
    """None if there is no such batch, or if a pause would hold any task outside `scope`."""
    row = connection.execute(select(named_batches.c.paused_at).where(named_batches.c.name == batch)).first()
    if row is None:
        return None
    if conditions := scope.conditions():
        counted = select(func.count()).select_from(tasks).where(tasks.c.batch == batch)
        inside = connection.scalar(counted.where(*conditions))
        if not inside or inside != connection.scalar(counted):
            return None
    event_id = connection.scalar(select(func.max(events.c.id)).where(pauses_after(batch, 0))) or 0
    last = paused_since(connection, batch, event_id - 1)
    return PauseState(row.paused_at is not None, event_id, last[0] if last else None)


def paused_since(connection: Connection, batch: str, event_id: int) -> list[Decided]:
    return _events(connection, pauses_after(batch, event_id))


def _concerns(task_id: str, operation_id: str | None) -> ColumnElement[bool]:
    if operation_id:
        return events.c.operation_id == operation_id
    return (events.c.task_id == task_id) & (events.c.action == UNDO)


def _events(connection: Connection, condition: ColumnElement[bool]) -> list[Decided]:
    query = select(
        events.c.at, events.c.actor, events.c.action, events.c.status, events.c.message, null(), events.c.task_id
    )
    return [Decided(*row) for row in connection.execute(query.where(condition).order_by(events.c.id).limit(_MOST))]


def _time(decided: Decided) -> float:
    return decided.at
