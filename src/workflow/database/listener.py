"""Hears `queue.notify` say that there is new work: through LISTEN on Postgres, and through inotify on SQLite.

It is only a hint. None arrives behind PgBouncer, or for SQLite outside Linux, so workers poll too.
"""

import asyncio
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from workflow.common.errors import WorkflowError
from workflow.common.threads import start_thread
from workflow.database.connections import Database
from workflow.database.outages import SILENCE_SECONDS, silence_limited
from workflow.database.queue import CHANNEL

_STOP_CHECK_SECONDS = 0.2
_RECONNECT_SECONDS = 2.0
_IN_ATTRIB = 0x4  # from <sys/inotify.h>


def listening(database: Database, on_hint: Callable[[], object]) -> AbstractContextManager[None]:
    """Call it on an event loop. `on_hint` may be called from another thread."""
    return _hearing_touches(database.file.wal_path, on_hint) if database.file else _hearing_postgres(database, on_hint)


@contextmanager
def _hearing_touches(path: Path, on_hint: Callable[[], object]) -> Iterator[None]:
    def hear(events: int) -> None:
        os.read(events, 4096)
        on_hint()

    with ExitStack() as undo:
        if sys.platform == "linux":
            libc, loop = ctypes.CDLL(None), asyncio.get_running_loop()
            # Either call fails once the account has used up its share of inotify.
            if (events := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
                undo.callback(os.close, events)
                libc.inotify_add_watch(events, os.fsencode(path), _IN_ATTRIB)
                loop.add_reader(events, hear, events)
                undo.callback(loop.remove_reader, events)
        yield


@contextmanager
def _hearing_postgres(database: Database, on_hint: Callable[[], object]) -> Iterator[None]:
    stopped = Event()
    with suppress(WorkflowError):  # polling finds the work too
        start_thread("workflow-listener", partial(_listen, database, on_hint, stopped))
    try:
        yield
    finally:
        stopped.set()


def _listen(database: Database, on_hint: Callable[[], object], stopped: Event) -> None:
    import psycopg  # slow to import, and of no use to SQLite

    engine = database.engine(pool_size=1, isolation_level="AUTOCOMMIT")
    while not stopped.is_set():
        with suppress(DBAPIError, psycopg.Error), engine.connect() as connection:
            try:
                raw: Any = connection.connection.driver_connection
                asked_at = float("-inf")
                while not stopped.is_set():
                    if time.monotonic() - asked_at >= SILENCE_SECONDS:  # again, to learn that the server still hears us
                        with silence_limited():
                            connection.execute(text(f"LISTEN {CHANNEL}"))
                        asked_at = time.monotonic()
                    if list(raw.notifies(timeout=_STOP_CHECK_SECONDS, stop_after=1)):
                        on_hint()
            finally:
                connection.invalidate()
        stopped.wait(_RECONNECT_SECONDS)
    engine.dispose()
