"""Single texts of a task's steps, as they may be shown, and how much of one a page holds."""

from sqlalchemy import Connection, func, select

from workflow.common.codes import AttemptOutcome
from workflow.database.tables import steps
from workflow.log.codec import Kind
from workflow.store.query import SHOWN_CONTENT

# The most of one text that a page holds, and that a row does. One character more is read, to show that there is more.
EXCERPT_CHARS = 2000
PREVIEW_CHARS = 200


def read_trace(connection: Connection, task_id: str, call_id: str | None, attempt: int | None) -> str | None:
    """The traceback of an attempt that raised. It was masked when it was stored."""
    ended = select(steps.c.trace).where(steps.c.task_id == task_id, steps.c.call_id == call_id)
    ended = ended.where(steps.c.kind == Kind.TOOL_FINISHED.value, steps.c.attempt == attempt)
    found: str | None = connection.scalar(ended.where(steps.c.status == AttemptOutcome.EXCEPTION.value))
    return found


def read_step_text(connection: Connection, task_id: str, seq: int) -> str | None:
    """All of one step's masked content, or else its message."""
    query = select(func.coalesce(SHOWN_CONTENT, steps.c.message)).where(steps.c.task_id == task_id, steps.c.seq == seq)
    found: str | None = connection.scalar(query)
    return found
