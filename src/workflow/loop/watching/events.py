"""What a caller hears while its task runs."""

from dataclasses import dataclass
from typing import Any

from workflow.loop.task import Task


@dataclass(frozen=True, slots=True)
class TextDelta:
    """Text as the model writes it. It is not yet checked, and `stream` does not mask it."""

    text: str


@dataclass(frozen=True, slots=True)
class Discarded:
    """The text since the last request will not be the answer: its attempt was cut off, or the answer rejected."""

    reason: str


@dataclass(frozen=True, slots=True)
class StepStored:
    """A step has been committed. `content` is masked."""

    seq: int
    kind: str
    name: str | None
    status: str | None
    code: str | None
    call_id: str | None
    content: Any


@dataclass(frozen=True, slots=True)
class Finished:
    """The last event. From `stream`, the task may be blocked, or still resumable."""

    task: Task


Event = TextDelta | Discarded | StepStored | Finished
