"""Checks what ties tasks and operations together: children, undos, and the operations that follow an undo."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, select

from workflow.audit.breach import Breach
from workflow.common.codes import Role
from workflow.database.tables import operations, tasks
from workflow.ledger.identity import generation_id, started_id, undo_id
from workflow.ledger.operation import PENDING, SUCCEEDED
from workflow.log import steps


def family_breaches(connection: Connection, task_id: str, log: Sequence[steps.Step]) -> Iterator[Breach]:
    def operation(id: str) -> Any:
        return connection.execute(
            select(operations.c.status, operations.c.undo_id).where(operations.c.id == id)
        ).first()

    started = {step.call_id for step in log if isinstance(step, steps.ToolStarted)}
    plans = {step.call_id: step for step in log if isinstance(step, steps.ToolPlanned) and step.call_id in started}
    role = Role.UNDO if isinstance(log[0], steps.Submitted) and log[0].about else Role.CHILD
    for plan in plans.values():
        where = (plan.seq, plan.operation_id)
        if plan.undoes and tuple(operation(plan.undoes) or ()) != (SUCCEEDED, plan.operation_id):
            message = f"{plan.tool} was entered to undo {plan.undoes}, which is no success that names it."
            yield Breach("operation_row", task_id, message, *where)
        if plan.first_id:
            before = generation_id(plan.first_id, plan.generation - 1)
            if not ((undo := operation(undo_id(before))) and undo.status == SUCCEEDED):
                yield Breach(
                    "repeated", task_id, f"{plan.tool} was entered again, but {before} was not undone.", *where
                )
        if plan.child:
            child_id, own = started_id(role, plan.operation_id), operation(plan.operation_id or "")
            child = connection.execute(select(tasks).where(tasks.c.id == child_id)).first()
            if child is None or child.caller_id != task_id:
                yield Breach("task_row", task_id, f"Its child {child_id} has no row that names it.", *where)
            elif own and (own.status == PENDING) != (child.finished_at is None):
                message = f"Its child {child_id} is {child.status}, but that call's operation is {own.status}."
                yield Breach("operation_row", task_id, message, *where)
