"""Moves tasks into and out of the queue. Each move raises the task's fencing token."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Update, bindparam, case, func, literal, select

from workflow.common.codes import Status
from workflow.database.tables import tasks

CHANNEL = "workflow_tasks"


def handing_over(picked: Select[Any]) -> Update:
    """A statement that gives the tasks to the worker in the parameter `claimant`, and returns their rows."""
    values = {"worker": bindparam("claimant"), "due_at": None, "status": _unless_cancelled(Status.RUNNING)}
    return _moving(picked, values)


def requeue(connection: Connection, picked: Select[Any]) -> list[str]:
    # Due since it was made, so that work already begun goes ahead of the rest of the queue.
    values = {"worker": None, "due_at": tasks.c.created_at, "status": _unless_cancelled(Status.QUEUED)}
    return [row.id for row in connection.execute(_moving(picked, values)).all()]


def notify(connection: Connection) -> None:
    """A hint for idle workers, who also poll. They get it once the transaction has committed."""
    if file := connection.get_execution_options().get("sqlite_file"):
        file.notify_after_turn()
    else:
        connection.execute(select(func.pg_notify(CHANNEL, literal(""))))


def _unless_cancelled(status: Status) -> ColumnElement[str]:
    return case((tasks.c.status == Status.CANCELLED.value, tasks.c.status), else_=status.value)


def _moving(picked: Select[Any], values: dict[str, Any]) -> Update:
    # As a plain subquery, the planner may run the pick more than once and so pass its limit.
    chosen = picked.with_for_update(skip_locked=True, of=tasks).cte("picked").prefix_with("MATERIALIZED")
    values = {
        "token": tasks.c.token + 1,
        "code": None,
        "operation_id": None,
        "operation_version": None,
        "wake_at": None,
    } | values
    return tasks.update().where(tasks.c.id.in_(select(chosen.c.id))).values(values).returning(*tasks.c)
