"""The part of an answer that says how a tool call went."""

from typing import Any, Generic, Literal

from pydantic import BaseModel, field_validator
from typing_extensions import TypeVar

Data = TypeVar("Data", default=None)


def is_blank_error(error: object) -> bool:
    """Whether this is the error object of a successful envelope, which models tend to copy."""
    return isinstance(error, dict) and all(value is None or value is False for value in error.values())


class ReportedError(BaseModel):
    """A failed call's error, copied from its output."""

    code: str
    message: str
    retryable: bool


# The docstring is sent to the model. `ToolReport[Order]` types `data`, which is otherwise always null.
class ToolReport(BaseModel, Generic[Data]):
    """How one tool call went, copied from its output. A failure has null data; a success has a null error."""

    call_id: str
    status: Literal["ok", "error"]
    data: Data | None = None
    error: ReportedError | None = None

    @field_validator("error", mode="before")
    @classmethod
    def _drop_blank_error(cls, error: Any) -> Any:
        return None if is_blank_error(error) else error
