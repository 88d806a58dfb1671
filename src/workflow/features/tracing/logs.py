"""Log records that carry the ids of their task, call and operation. They hold no content."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from workflow.common.codes import CUT_OFF
from workflow.common.text import dumps, printable
from workflow.log import steps
from workflow.log.codec import row_of

_FIELDS = ("task_id", "call_id", "operation_id")
_LEVELS: dict[type, int] = {
    **dict.fromkeys((steps.Blocked, steps.Failed, steps.RequestFailed), logging.WARNING),
    **dict.fromkeys(
        (steps.Completed, steps.Resumed, steps.Released, steps.Reconciled, steps.ToolFinished), logging.INFO
    ),
}

_ids: ContextVar[tuple[str | None, str | None, str | None]] = ContextVar("workflow_ids", default=(None, None, None))
_logger = logging.getLogger("workflow.steps")
# The log and each command's output say all this already, so it is printed only where logging is set up.
_logger.addHandler(logging.NullHandler())


def add_log_ids(record: logging.LogRecord) -> bool:
    """A filter for a handler. Gives every record `task_id`, `call_id` and `operation_id`, from inside tools too."""
    for name, value in zip(_FIELDS, _ids.get(), strict=True):
        vars(record).setdefault(name, value)
    return True


@contextmanager
def logging_ids(task_id: str, call_id: str | None = None, operation_id: str | None = None) -> Iterator[None]:
    """Give these ids to the log records made inside, also by tasks and threads that start there."""
    token = _ids.set((task_id, call_id, operation_id))
    try:
        yield
    finally:
        _ids.reset(token)


def log_step(task_id: str, step: steps.Step) -> None:
    cut_off = isinstance(step, steps.ToolFinished) and step.outcome in CUT_OFF
    level = logging.WARNING if cut_off else _LEVELS.get(type(step), logging.DEBUG)
    if _logger.isEnabledFor(level):
        row = row_of(step)
        ids = dict(zip(_FIELDS, (task_id, row.call_id, row.operation_id), strict=True))
        facts = {"name": row.name, "status": row.status, "code": row.code} | ids
        # Quoted, since a model chooses some of these.
        words = " ".join(f"{name}={printable(dumps(value))}" for name, value in facts.items() if value)
        _logger.log(level, "%s %s", str(row.kind), words, extra=ids)
