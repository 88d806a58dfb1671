"""Every exception that crosses the package's edge, in either direction."""

from typing import Any


class WorkflowError(Exception):
    """An expected failure. Its message names the cause and the next step, so it needs no traceback."""

    code = "WORKFLOW_ERROR"


class DefinitionError(WorkflowError, ValueError):
    """A tool, an agent or an app cannot work as it is declared."""

    code = "BAD_DEFINITION"


class InputError(WorkflowError, ValueError):
    """An argument, an option or an input file was refused. Nothing was changed."""

    code = "BAD_INPUT"


class TaskConflict(InputError):
    """The task id already belongs to another submission."""

    code = "TASK_CONFLICT"


class NotFound(WorkflowError, LookupError):
    """The log holds nothing under that id."""

    code = "NOT_FOUND"


class DecisionRefused(WorkflowError):
    """An operator's decision does not fit the present state of the task or operation."""

    code = "DECISION_REFUSED"


class DatabaseError(WorkflowError):
    """The database cannot be reached, read or written, or has another release's schema."""

    code = "DATABASE_ERROR"


class LogRewound(WorkflowError):
    """The log may have forgotten side effects, and runs no task until an operator has recovered it."""

    code = "LOG_REWOUND"


class Blocked(WorkflowError):
    """A direct call has no outcome yet. It is stored, and the same call carries it on."""

    code = "BLOCKED"

    def __init__(self, message: str, task_id: str, reason: str, command: str, task: Any = None) -> None:
        super().__init__(message)
        self.task_id, self.reason, self.command, self.task = task_id, reason, command, task

    def __reduce__(self) -> tuple[Any, ...]:
        # Some frameworks store their exceptions, and the task holds sensitive values.
        return type(self), (str(self), self.task_id, self.reason, self.command)


class ToolError(Exception):
    """Raised by a tool to say: this attempt did nothing. The model gets all three values unchanged."""

    def __init__(self, code: str, message: str, retryable: bool = False) -> None:
        super().__init__(code, message, retryable)
        self.code = str(code)
        self.message = str(message)
        self.retryable = bool(retryable)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class EndTask(ToolError):
    """Raised by a tool to say: this attempt did nothing, and the task fails with this code."""


class InvalidAnswer(ValueError):
    """Raised by a validator. The message goes back to the model."""
