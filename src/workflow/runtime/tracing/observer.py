"""Tells those who watch a task what its driver has committed: the caller's stream, `logging` and OpenTelemetry."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from workflow.core.text import loads
from workflow.log.steps import Kind, Step
from workflow.loop.events import Discarded, Event, StepStored
from workflow.loop.state import State
from workflow.runtime.tracing.logs import log_step, logging_ids


def _is_tracing() -> bool:
    """A program that has not imported OpenTelemetry has set up no tracing, and so does not pay for its import."""
    return "opentelemetry.trace" in sys.modules


def remember_caller(submitted: Step) -> None:
    if _is_tracing():
        from workflow.runtime.tracing.spans import remember_current_span

        remember_current_span(submitted)


class Observer:
    def __init__(
        self, task_id: str, earlier: Sequence[Step], listener: Callable[[Event], None] | None, now: Callable[[], float]
    ) -> None:
        self._task_id, self._listener = task_id, listener
        self._spans = None
        if _is_tracing():
            from workflow.runtime.tracing.spans import Spans

            self._spans = Spans(earlier, now)

    @contextmanager
    def task(self, state: Callable[[], State]) -> Iterator[None]:
        with logging_ids(self._task_id), self._spans.task(state) if self._spans else nullcontext():
            yield

    @contextmanager
    def attempt(self, call_id: str | None, operation_id: str | None) -> Iterator[None]:
        """Start a tool's attempt, or with no `call_id` the model's, inside this."""
        span = self._spans.attempt(call_id) if self._spans else nullcontext()
        with logging_ids(self._task_id, call_id, operation_id), span:
            yield

    def before_commit(self, steps: Sequence[Step]) -> None:
        if self._spans and steps:
            self._spans.before_commit(steps[0])

    def stored(self, steps: Sequence[Step]) -> None:
        for step in steps:
            log_step(self._task_id, step)
            if self._spans:
                self._spans.stored(self._task_id, step)
            if self._listener:
                _announce(step, self._listener)


def _announce(step: Step, listener: Callable[[Event], None]) -> None:
    shown = step.masked or step.content
    listener(StepStored(step.seq, step.kind, step.name, step.status, step.code, step.call_id, shown and loads(shown)))
    rejected = step.kind is Kind.VALIDATION and step.status != "ok"
    if rejected or step.kind is Kind.REQUEST_FAILED or step.fact("unusable"):
        listener(Discarded(step.message or ""))
