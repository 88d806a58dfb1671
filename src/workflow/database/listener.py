"""Postgres's word that there is new work. It is only a hint: behind PgBouncer none arrives, and workers poll."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event
from typing import Any

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from workflow.core.errors import WorkflowError
from workflow.core.threads import start_thread
from workflow.database.connections import Database
from workflow.database.outages import SILENCE_SECONDS, silence_limited
from workflow.database.queue import CHANNEL

_STOP_CHECK_SECONDS = 0.2
_RECONNECT_SECONDS = 2.0


@contextmanager
def listening(database: Database, on_hint: Callable[[], object]) -> Iterator[None]:
    stopped = Event()
    if not database.is_sqlite:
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
