"""One module per system. Each has `start(setting, payments)`, an async context manager that yields a `System`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..job import Job


@dataclass(frozen=True)
class System:
    # Runs a new task, and returns its answer.
    run: Callable[[Job], Awaitable[object]]
    # Finishes the tasks that a killed process left, and returns their answers.
    recover: Callable[[list[Job]], Awaitable[list[object]]] | None = None
    # Stores a task without starting it.
    submit: Callable[[Job], Awaitable[object]] | None = None
