"""Passes a task's events to its caller's `stream`, and its text to watchers. Losing text costs them only time."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from workflow.common.errors import InputError
from workflow.common.text import storable
from workflow.database.writer import Writer
from workflow.features.watch.events import Discarded, Event, TextDelta, discards_text, stored_event
from workflow.features.watch.storage import OpenRequest, Piece, write_all
from workflow.log.steps import Step
from workflow.runtime.claimed import ClaimedTask
from workflow.runtime.seams import Observer
from workflow.store.tasks import Log

# The pieces of every response in the process then share a commit, and a quick response needs none.
_GATHERING_SECONDS = 0.05

logger = logging.getLogger("workflow")


class LiveText:
    """The text of one response that is being streamed."""

    def __init__(self, writer: Writer, request: OpenRequest) -> None:
        self._writer, self._request = writer, request
        self._gathered: list[str] = []
        self._pieces = 0
        self._sending: asyncio.Task[None] | None = None

    def add(self, text: str) -> None:
        self._gathered.append(text)
        self._sending = self._sending or asyncio.create_task(self._send())

    def end(self) -> None:
        if self._sending:
            self._sending.cancel()
        if self._pieces:
            with suppress(InputError):  # the engine has closed
                self._writer.submit(write_all, self._request, is_logged=False)

    async def _send(self) -> None:
        loop = asyncio.get_running_loop()
        while self._gathered:
            await asyncio.sleep(_GATHERING_SECONDS - loop.time() % _GATHERING_SECONDS)
            piece = Piece(*self._request, self._pieces, storable("".join(self._gathered)))
            self._gathered, self._pieces = [], self._pieces + 1
            try:
                await asyncio.wrap_future(self._writer.submit(write_all, piece, is_logged=False))
            except Exception as error:
                logger.warning("Watchers of task %s must wait for its whole response: %s", piece.task_id, error)
                return  # and `_sending` stays, so that no piece follows the gap
        self._sending = None


class LiveTextObserver(Observer):
    def __init__(self, task: ClaimedTask) -> None:
        self._task = task
        self._live: LiveText | None = None

    def heard_text(self, text: str | None) -> None:
        state = self._task.state
        if text is None and self._live:
            self._live.end()
            self._live = None
        elif text is not None and state.request:
            self._live = self._live or LiveText(self._task.store.writer, OpenRequest(state.task_id, state.request.seq))
            self._live.add(text)


def live_text_observer(task: ClaimedTask, log: Log | None) -> LiveTextObserver | None:
    # Part of a value cannot be recognised, so text that may need masking waits until it is whole.
    return LiveTextObserver(task) if task.agent.delivery == "stream" and not task.masker else None


@dataclass(slots=True)
class StreamObserver(Observer):
    listener: Callable[[Event], None]

    def heard_text(self, text: str | None) -> None:
        if text is not None:
            self.listener(TextDelta(text))

    def stored(self, stored: Sequence[Step]) -> None:
        for step in stored:
            self.listener(stored_event(step))
            if discards_text(step):
                self.listener(Discarded(step.message or ""))


def stream_observer(task: ClaimedTask, log: Log | None) -> StreamObserver | None:
    """The caller hears its own task, and not those that it starts."""
    return StreamObserver(task.run.listener) if task.run.listener and not (log and log.row.caller_id) else None
