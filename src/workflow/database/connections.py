"""Connections to either database, and which of their failures pass by themselves."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

from workflow.core.errors import DatabaseError, InputError

T = TypeVar("T")

URL_VARIABLE = "WORKFLOW_DATABASE_URL"
DEFAULT_URL = "sqlite:///workflow.db"
# Covers a restart or a failover. A result in hand is held that long.
DATABASE_OUTAGE_PATIENCE_SECONDS = 300.0
READ_CONNECTIONS = 3

# A dropped connection is mended sooner than this, and is no news.
_QUIET_OUTAGE_SECONDS = 2.0
_WARNING_INTERVAL_SECONDS = 60.0
_SQLITE_BUSY_SECONDS = 5.0
_POSTGRES_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "15"}
# Connection lost, deadlock, server going down or starting, idle transaction ended, no connection free.
_PASSING_STATES = ("08", "40", "57P0", "25P03", "53300")
_EXAMPLES = "Use sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME."

logger = logging.getLogger("workflow")


class Database:
    def __init__(self, url: str | None) -> None:
        given = url if url is not None else os.environ.get(URL_VARIABLE) or None
        self.is_default = given is None
        self.url = _parse(DEFAULT_URL if given is None else given)
        self.is_sqlite = self.url.drivername == "sqlite"
        self.is_relative = self.is_sqlite and not os.path.isabs(
            os.path.expanduser(make_url(given or DEFAULT_URL).database or "")
        )
        self.readers = self.engine(pool_size=READ_CONNECTIONS, pool_timeout=None, isolation_level="AUTOCOMMIT")
        # SQLite has one writer. Threads queue here, because its own busy handler sleeps and is not fair.
        self.sqlite_turn = Lock()
        self._next_warning_at = float("-inf")

    def __str__(self) -> str:
        """Holds no password."""
        url = self.url
        if self.is_sqlite:
            return f"sqlite:///{url.database}"
        return str(URL.create("postgresql", url.username, None, url.host, url.port, url.database))

    @property
    def path(self) -> Path | None:
        return Path(self.url.database or "") if self.is_sqlite else None

    def engine(self, **options: Any) -> Engine:
        options = {"max_overflow": 0, "hide_parameters": True} | options
        if not self.is_sqlite:
            # A prepared statement does not survive PgBouncer's transaction mode.
            arguments = {"prepare_threshold": None, "client_encoding": "utf8"}
            return create_engine(self.url, connect_args=arguments, **{"isolation_level": "READ COMMITTED"} | options)
        engine = create_engine(self.url, connect_args={"timeout": _SQLITE_BUSY_SECONDS}, **options)
        event.listen(engine, "connect", _configure_sqlite)
        return engine

    def writing_engine(self, **options: Any) -> Engine:
        engine = self.engine(pool_size=1, **options)
        if self.is_sqlite:
            event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA journal_mode=WAL"))
            # The driver would begin only at the first write, leaving earlier reads outside the transaction.
            event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
        return engine

    def write_turn(self) -> AbstractContextManager[object]:
        return self.sqlite_turn if self.is_sqlite else nullcontext()

    def read(self, query: Callable[[Connection], T]) -> T:
        """Run `query` outside any transaction, and again if the database was away."""

        def once() -> T:
            with self.readers.connect() as connection:
                return query(connection)

        return self.patiently(once)

    def patiently(self, work: Callable[[], T]) -> T:
        with self.plain_errors():
            try:
                return work()
            except DBAPIError as error:
                if not will_pass(error):
                    raise
            return Retrying(
                retry=retry_if_exception(will_pass),
                stop=stop_after_delay(DATABASE_OUTAGE_PATIENCE_SECONDS),
                wait=wait_random_exponential(0.02, max=0.5),
                before_sleep=self._warn_of_outage,
                reraise=True,
            )(work)

    def _warn_of_outage(self, retry: RetryCallState) -> None:
        error, now = retry.outcome and retry.outcome.exception(), time.monotonic()
        lasting = (retry.seconds_since_start or 0.0) >= _QUIET_OUTAGE_SECONDS
        if isinstance(error, DBAPIError) and lasting and now >= self._next_warning_at:
            self._next_warning_at = now + _WARNING_INTERVAL_SECONDS
            logger.warning(
                "Waiting up to %g s for the database %s: %s.", DATABASE_OUTAGE_PATIENCE_SECONDS, self, _cause(error)
            )

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            advice = "Nothing stored is lost: fix that, then run the command again."
            raise DatabaseError(f"Cannot use the database {self}: {_cause(error)}. {advice}") from None


def _cause(error: DBAPIError) -> str:
    return str(error.orig).strip().partition("\n")[0].rstrip(".")


def will_pass(error: BaseException) -> bool:
    if not isinstance(error, DBAPIError):
        return False
    if isinstance(error.orig, sqlite3.Error):
        return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
    state = getattr(error.orig, "sqlstate", None)
    return state.startswith(_PASSING_STATES) if state else isinstance(error, OperationalError | InterfaceError)


def _configure_sqlite(raw: sqlite3.Connection, _: object) -> None:
    raw.isolation_level = None
    # For a new file. A turn's rows leave much of a 4 kB page unused.
    raw.execute("PRAGMA page_size=8192")
    raw.execute("PRAGMA synchronous=FULL")
    # macOS does not flush the drive's cache for a plain fsync.
    raw.execute("PRAGMA fullfsync=ON")
    # On from the first write, since a page split leaves copies of a row that a later erase cannot find.
    raw.execute("PRAGMA secure_delete=ON")


def _parse(given: str) -> URL:
    try:
        url = make_url(given)
    except (ArgumentError, ValueError):
        raise InputError(f"The database URL cannot be read. {_EXAMPLES}") from None
    backend = url.get_backend_name()
    if backend in ("postgres", "postgresql"):
        if "@" in (url.host or "") + (url.database or ""):
            # Part of the password was taken for the host, and an error would print it.
            raise InputError("The database URL has more than one @. Write an @ in the password as %40.")
        return url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query})
    if backend != "sqlite":
        raise InputError(f"The log cannot be kept in {backend}. {_EXAMPLES}")
    if url.database in (None, "", ":memory:"):
        raise InputError(f"A log in memory would not outlive a crash. {_EXAMPLES}")
    return URL.create("sqlite", database=os.path.abspath(os.path.expanduser(url.database or "")))
