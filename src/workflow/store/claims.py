"""Handing tasks to workers, and taking them back from the dead."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, bindparam, case, func, literal, select

from workflow.core.codes import Status
from workflow.database import liveness
from workflow.database.tables import operations, tasks, workers
from workflow.store.tasks import PAGE, Log, TaskRow, read_logs

CHANNEL = "workflow_tasks"
# A row stays while its writer might come back to ask whether a commit went through.
_FORGET_WORKER_SECONDS = 24 * 3600.0

_owner = tasks.alias("owner")


class Claim(NamedTuple):
    task_id: str
    worker: str
    now: float


class Progress(NamedTuple):
    """Enough of a task to tell whether waiting for it can lead anywhere."""

    status: str
    worker: str | None
    due_at: float | None
    owner_worker: str | None  # of the task whose operation this one waits for
    owner_due_at: float | None
    operation_changed: bool | None


def _unless_cancelled(status: Status) -> ColumnElement[str]:
    return case((tasks.c.status == Status.CANCELLED.value, tasks.c.status), else_=status.value)


def _update(connection: Connection, picked: Select[Any], values: dict[str, Any]) -> list[TaskRow]:
    # As a plain subquery, the planner may run the pick more than once and so pass its limit.
    chosen = picked.with_for_update(skip_locked=True, of=tasks).cte("picked").prefix_with("MATERIALIZED")
    values = {"token": tasks.c.token + 1, "code": None, "operation_id": None, "operation_version": None} | values
    statement = tasks.update().where(tasks.c.id.in_(select(chosen.c.id))).values(values).returning(*tasks.c)
    return [TaskRow(*row) for row in connection.execute(statement).all()]


def _claim(connection: Connection, picked: Select[Any], worker: str) -> list[Log]:
    rows = _update(connection, picked, {"worker": worker, "due_at": None, "status": _unless_cancelled(Status.RUNNING)})
    return read_logs(connection, rows)


def _requeue(connection: Connection, picked: Select[Any]) -> int:
    # Due since it was made, so that work already begun goes ahead of the rest of the queue.
    values = {"worker": None, "due_at": tasks.c.created_at, "status": _unless_cancelled(Status.QUEUED)}
    return len(_update(connection, picked, values))


def claim_named(connection: Connection, claims: list[Claim]) -> list[Log | None]:
    now = max(claim.now for claim in claims)
    # A test that plainly rules out NULL lets the planner scan the queue's index, which may hold the whole batch.
    is_due = func.coalesce(tasks.c.due_at, now + 1) <= now
    picked = select(tasks.c.id).where(tasks.c.id.in_([claim.task_id for claim in claims]), is_due)
    logs = {log.row.id: log for log in _claim(connection, picked, claims[0].worker)}
    return [logs.pop(claim.task_id, None) for claim in claims]


def claim_due(connection: Connection, agent: str, limit: int, worker: str, now: float) -> list[Log]:
    picked = select(tasks.c.id).where(tasks.c.agent == agent, tasks.c.due_at <= now)
    return _claim(connection, picked.order_by(tasks.c.due_at).limit(limit), worker)


def give_back(connection: Connection, task_id: str, token: int) -> None:
    """For a task whose driver could not record why it stopped."""
    held = (tasks.c.id == task_id, tasks.c.token == token, tasks.c.worker.is_not(None))
    _requeue(connection, select(tasks.c.id).where(*held))


def held_tokens(connection: Connection, worker: str) -> dict[str, int]:
    rows = connection.execute(select(tasks.c.id, tasks.c.token).where(tasks.c.worker == worker)).all()
    return {row.id: row.token for row in rows}


def outlook(connection: Connection, agents: Sequence[str]) -> tuple[dict[str, float], bool]:
    """When each agent's next task is due, and whether any of their tasks is being run or about to be woken."""
    mine = tasks.c.agent.in_(agents)
    held = select(tasks.c.id).where(tasks.c.worker.is_not(None), mine).exists()
    due = select(func.min(tasks.c.due_at)).where(tasks.c.due_at.is_not(None))
    firsts = [due.where(tasks.c.agent == agent).scalar_subquery() for agent in agents]
    # One statement, so that a task that moves from one of these to another is seen in one of them.
    row: Sequence[Any] = connection.execute(select(held | _WOKEN.where(mine).exists(), *firsts)).one()
    return {agent: at for agent, at in zip(agents, row[1:], strict=True) if at is not None}, bool(row[0])


_current_version = select(operations.c.version).where(operations.c.id == tasks.c.operation_id).scalar_subquery()
_WOKEN = select(tasks.c.id).where(tasks.c.operation_id.is_not(None), tasks.c.operation_version != _current_version)
_HOLDERS = select(tasks.c.worker).where(tasks.c.worker.is_not(None)).distinct()
_STANDINGS = (
    select(
        tasks.c.id,
        tasks.c.status,
        tasks.c.worker,
        tasks.c.due_at,
        _owner.c.worker,
        _owner.c.due_at,
        operations.c.version != tasks.c.operation_version,
    )
    .outerjoin(operations, operations.c.id == tasks.c.operation_id)
    .outerjoin(_owner, _owner.c.id == operations.c.task_id)
    .where(tasks.c.id.in_(bindparam("ids", expanding=True)))
)


def progress_of(connection: Connection, ids: Sequence[str]) -> dict[str, Progress]:
    pages = (connection.execute(_STANDINGS, {"ids": ids[at : at + PAGE]}).all() for at in range(0, len(ids), PAGE))
    return {row[0]: Progress(*row[1:]) for page in pages for row in page}


def dead_holders(connection: Connection, me: str, now: float) -> set[str]:
    holders = set(connection.execute(_HOLDERS).scalars().all()) - {me}
    return holders - liveness.live_workers(connection, now, holders) if holders else set()


def needs_sweep(connection: Connection, me: str, now: float) -> bool:
    return bool(dead_holders(connection, me, now)) or connection.execute(_WOKEN.limit(1)).first() is not None


def sweep(connection: Connection, me: str, now: float) -> int:
    """Make due the tasks of dead workers, and those whose operation has changed. Returns how many."""
    count = wake(connection)
    if dead := dead_holders(connection, me, now):
        count += _requeue(connection, select(tasks.c.id).where(tasks.c.worker.in_(dead)))
        _forget_workers(connection, now)
    return count


def wake(connection: Connection, operation_id: str | None = None) -> int:
    count = _requeue(connection, _WOKEN if operation_id is None else _WOKEN.where(tasks.c.operation_id == operation_id))
    if count:
        notify(connection)
    return count


def notify(connection: Connection) -> None:
    """A hint for idle workers, who also poll."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_notify(CHANNEL, literal(""))))


def _forget_workers(connection: Connection, now: float) -> None:
    for row in connection.execute(select(workers)).all():
        if row.expires_at < now - _FORGET_WORKER_SECONDS or liveness.died_here(row.host, row.lock_path):
            unlocked = select(workers.c.id).where(workers.c.id == row.id).with_for_update(skip_locked=True)
            connection.execute(workers.delete().where(workers.c.id.in_(unlocked)))
            if liveness.died_here(row.host, row.lock_path):
                liveness.remove_lock(row.lock_path)
