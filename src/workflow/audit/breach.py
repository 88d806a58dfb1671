"""What `verify` reports."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Breach:
    code: str
    task_id: str | None  # None if it concerns no task, as a missing guard does
    message: str
    seq: int | None = None
    operation_id: str | None = None
