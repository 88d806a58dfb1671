"""What the caller of a direct call gets, once its task has come to rest."""

from typing import Any

from workflow.common.codes import Status
from workflow.common.errors import Blocked, EndTask, ToolError, command_line
from workflow.common.text import loads
from workflow.features.direct.program import output_of
from workflow.ledger import envelope
from workflow.loop.task import Task


def result_of(task: Task) -> Any:
    """The result as plain JSON. Raises the call's ToolError, or Blocked."""
    if task.status is Status.COMPLETED:
        return loads(envelope.unavailable("was erased")) if task.erased else task.answer
    if task.status is Status.FAILED and (output := output_of(task.state)) and output.code:
        error = (output.value() or {}).get("error") or {"code": output.code, "message": "It was erased."}
        raise (EndTask if output.ends_task else ToolError)(**error)
    raise blocked_by(task)


def blocked_by(task: Task) -> Blocked:
    """Frameworks pass its message to their model, so it holds only what the log shows with masks."""
    hold = task.blocked or task.waiting
    if hold:
        reason, why = hold.reason, hold.message
    elif task.status in (Status.QUEUED, Status.RUNNING):
        reason, why = "stopped", "Its process stopped before it had an outcome."
    else:
        # A cancelled call may have had its effect, so this is no ToolError.
        reason, why = task.status.value, "It will not be carried on."
    is_over = task.finished_at is not None
    command = (hold and hold.command) or command_line("show" if is_over else "resume", [], [task.id])
    message = f"The call has no outcome: task {task.id} is {task.status}. {why} An operator can run: {command}"
    return Blocked(message, task.id, reason, command, task)
