"""Passes a response's text on while it is being written: to the caller's `stream`, and to watchers in any process.

For watchers it goes through a table. The rows are no part of the log: nothing is decided by them, losing them costs a
watcher only time, and their worker deletes them when the request ends. A table is used, and not Postgres's NOTIFY,
because it works on SQLite and through PgBouncer, and because a watcher that comes late can still read the beginning.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from sqlalchemy import Connection, TextClause, select, text, tuple_

from workflow.common.errors import InputError
from workflow.common.text import dumps, storable
from workflow.database import bulk
from workflow.database.tables import live_text, tasks
from workflow.database.writer import Writer
from workflow.features.watch.events import Discarded, Event, TextDelta, discards_text, stored_event
from workflow.log.steps import Step
from workflow.runtime.claimed import ClaimedTask
from workflow.runtime.seams import Observer
from workflow.store.tasks import Log

# The pieces of every response in the process then share a commit, and a quick response needs none.
_GATHERING_SECONDS = 0.05

logger = logging.getLogger("workflow")


class Piece(NamedTuple):
    """One row of a response's live text."""

    task_id: str
    request_seq: int
    number: int  # from 0
    text: str


class OpenRequest(NamedTuple):
    task_id: str
    request_seq: int


class LiveText:
    """Writes the text of one streamed response to the table, in pieces."""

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
                self._writer.submit(_write_all, self._request, is_logged=False)

    async def _send(self) -> None:
        loop = asyncio.get_running_loop()
        while self._gathered:
            await asyncio.sleep(_GATHERING_SECONDS - loop.time() % _GATHERING_SECONDS)
            piece = Piece(*self._request, self._pieces, storable("".join(self._gathered)))
            self._gathered, self._pieces = [], self._pieces + 1
            try:
                await asyncio.wrap_future(self._writer.submit(_write_all, piece, is_logged=False))
            except Exception as error:
                logger.warning("Watchers of task %s must wait for its whole response: %s", piece.task_id, error)
                return  # and `_sending` stays, so that no piece follows the gap
        self._sending = None


class LiveTextObserver(Observer):
    """Passes a task's streamed text to watchers."""

    def __init__(self, task: ClaimedTask) -> None:
        self._task = task
        self._live: LiveText | None = None

    @contextmanager
    def driving(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.heard_text(None)  # a request that is given up ends only after its task has gone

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
    """Passes a task's text and steps to the caller of `stream`."""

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
    """The observer for a task whose caller is listening. It hears its own task, and not those that it starts."""
    return StreamObserver(task.run.listener) if task.run.listener and not (log and log.row.caller_id) else None


def _write_all(connection: Connection, changes: Sequence[Piece | OpenRequest]) -> list[None]:
    """Adds the pieces, and removes those of the requests, which have ended."""
    ended = {each for each in changes if isinstance(each, OpenRequest)}
    if pieces := [each._asdict() for each in changes if isinstance(each, Piece)]:
        bulk.add(connection, live_text, pieces)
    if ended:
        of_tasks = live_text.c.task_id.in_([each.task_id for each in ended])
        of_requests = tuple_(live_text.c.task_id, live_text.c.request_seq).in_(ended)
        connection.execute(live_text.delete().where(of_tasks, of_requests))
    return [None] * len(changes)


def remove_left_behind(connection: Connection) -> None:
    """Delete the live text that workers which died have left."""
    is_held = select(tasks.c.id).where(tasks.c.id == live_text.c.task_id, tasks.c.worker.is_not(None)).exists()
    connection.execute(live_text.delete().where(~is_held))


def read_pieces(connection: Connection, known: Mapping[OpenRequest, int]) -> Sequence[Piece]:
    """The pieces of each request that come after the number that is known of it, in order."""
    asked = [{"id": task_id, "seq": seq, "known": count} for (task_id, seq), count in known.items()]
    rows = connection.execute(_new_pieces(connection.dialect.name), {"rows": dumps(asked)}).all() if asked else ()
    return sorted(map(Piece._make, rows))


@cache
def _new_pieces(dialect: str) -> TextClause:
    return text(f"""
        SELECT p.task_id, p.request_seq, p.number, p.text
        FROM {bulk.rows(dialect, {"id": "TEXT", "seq": "INTEGER", "known": "INTEGER"})}
        CROSS JOIN workflow_live_text p WHERE p.task_id = r.id AND p.request_seq = r.seq AND p.number >= r.known
    """)
