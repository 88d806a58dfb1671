"""Refuses the retry of a task whose code would go on from an effect which another task has undone."""

from sqlalchemy import Connection

from workflow.common.codes import Decision, Role, Status
from workflow.common.errors import Command, DecisionRefused
from workflow.ledger.operation import FAILED
from workflow.ledger.storage import read_operation
from workflow.store.decisions import Judged
from workflow.store.tasks import descendants, read_logs


def refuse_retry_after_reversal(connection: Connection, judged: Judged) -> None:
    """Raises DecisionRefused. The code would be given that effect's stored result, and could not tell."""
    state, now = judged.state, judged.decision.author.now
    if not (state.runner and judged.decision.action is Decision.RETRY and judged.log.row.status == Status.FAILED):
        return
    below = descendants(connection, [state.task_id])
    believed = read_logs(
        connection, [row for row in below if row.role == Role.CHILD and row.status == Status.COMPLETED]
    )
    calls = (call for each in (state, *(log.state() for log in believed)) for call in each.calls.values())
    done = {call.operation_id: call.tool for call in calls if call.operation_id and call.has_succeeded}
    own = {state.task_id, *(row.id for row in below)}
    for id, tool in done.items():
        effect = read_operation(connection, id, now)
        undo = read_operation(connection, effect.undo_id, now) if effect and effect.undo_id else None
        if undo and undo.status is not FAILED and undo.task_id not in own and undo.id not in done:
            raise DecisionRefused(
                f"Task {undo.task_id} has run {undo.tool} to undo {tool}, and a retry of task {state.task_id} would "
                "still count on that. Submit a new task. See:",
                Command("show", [undo.task_id]),
            )
