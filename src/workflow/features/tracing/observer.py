"""Tells those who watch a task what its driver has committed: the caller's stream, `logging` and OpenTelemetry."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from workflow.features.tracing.logs import log_step, logging_ids
from workflow.features.watch.events import Discarded, Event, discards_text, stored_event
from workflow.log.steps import S, Step
from workflow.loop.state import State

# Each hears of every step that this process stores.
step_listeners: list[Callable[[Step], None]] = []


def _is_tracing() -> bool:
    """A program that has not imported OpenTelemetry has set up no tracing, and so does not pay for its import."""
    return "opentelemetry.trace" in sys.modules


def with_caller(submitted: S) -> S:
    if _is_tracing():
        from workflow.features.tracing.spans import with_current_span

        return with_current_span(submitted)
    return submitted


class Observer:
    def __init__(
        self,
        task_id: str,
        earlier: Sequence[Step],
        listener: Callable[[Event], None] | None,
        now: Callable[[], float],
        provider: str,
    ) -> None:
        self._task_id, self._listener = task_id, listener
        self._spans = None
        if _is_tracing():
            from workflow.features.tracing.spans import Spans

            self._spans = Spans(earlier, now, provider)

    def task(self, state: Callable[[], State]) -> AbstractContextManager[None]:
        ids = logging_ids(self._task_id)
        return _both(ids, self._spans.task(state)) if self._spans else ids

    def attempt(self, call_id: str | None, operation_id: str | None) -> AbstractContextManager[None]:
        """Start a tool's attempt, or with no `call_id` the model's, inside this."""
        ids = logging_ids(self._task_id, call_id, operation_id)
        return _both(ids, self._spans.attempt(call_id)) if self._spans else ids

    def before_commit(self, staged: list[Step]) -> list[Step]:
        return [self._spans.before_commit(staged[0]), *staged[1:]] if self._spans and staged else staged

    def stored(self, stored: Sequence[Step]) -> None:
        for step in stored:
            log_step(self._task_id, step)
            for hear in step_listeners:
                hear(step)
            if self._spans:
                self._spans.stored(self._task_id, step)
            if self._listener:
                _announce(step, self._listener)


@contextmanager
def _both(outer: AbstractContextManager[object], inner: AbstractContextManager[object]) -> Iterator[None]:
    with outer, inner:
        yield


def _announce(step: Step, listener: Callable[[Event], None]) -> None:
    listener(stored_event(step))
    if discards_text(step):
        listener(Discarded(step.message or ""))
