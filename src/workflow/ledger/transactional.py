"""The transaction of a transactional tool: its writes commit together with its operation's success, or not at all."""

import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, suppress
from threading import Lock
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, event, text
from sqlalchemy.exc import InvalidRequestError

from workflow.database.connections import Database
from workflow.database.outages import SILENCE_SECONDS, silence_limited
from workflow.database.sqlite_file import FileDisplaced
from workflow.ledger.operation import Operation
from workflow.ledger.storage import replace_operation

T = TypeVar("T")

# Postgres runs a held cursor's query at COMMIT. This one's cannot succeed, so nothing commits while it is open.
_GUARD = text("DECLARE workflow_guard CURSOR WITH HOLD FOR SELECT CAST(random() || :why AS int)")
# The connection is read-only but for this one transaction. A tool that ends it cannot write in the next.
_WRITABLE = text("SET TRANSACTION READ WRITE")
_LIMITS = text(
    "SELECT set_config('statement_timeout', :ms, true), set_config('idle_in_transaction_session_timeout', :ms, true),"
    " CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"
)
_RULE = "A transactional tool cannot commit or roll back, or go on past its timeout"
_ON_ERROR = "workflow_on_error"
# With the writer, the listener and the readers, that makes nine connections at most.
_POSTGRES_CONNECTIONS = 4


class ToolTransaction:
    """The transaction of one attempt. `run` belongs to the tool's thread, and `revoke` may come from any other."""

    def __init__(self, database: Database, engine: Engine) -> None:
        self._database, self._engine = database, engine
        self._statement = Lock()  # held while one runs, so that none can slip in behind a rollback and autocommit
        self._sqlite: sqlite3.Connection | None = None
        self._revoked = self._ours = self._in_statement = False
        self._turn = ExitStack()

    def run(self, timeout: float, work: Callable[[Connection], tuple[T, Operation | None]]) -> T:
        """Run `work` in the transaction.

        It returns its result, and the operation to commit with its writes, or None to roll them back.
        """
        self._turn.enter_context(self._database.write_turn())
        try:
            with silence_limited():
                connection = self._engine.connect()
            with connection, silence_limited(timeout + SILENCE_SECONDS):
                return self._transact(connection, timeout, work)
        finally:
            with self._statement:
                self._end_turn()

    def revoke(self) -> None:
        """Take SQLite's one write lock back from a tool that overran. Postgres ends such a transaction by itself."""
        self._revoked = True
        if raw := self._sqlite:
            with suppress(sqlite3.ProgrammingError):  # it has just been closed
                raw.interrupt()
        with self._statement:
            if self._sqlite:
                self._ours = True
                self._sqlite.rollback()
                self._ours = False
                self._end_turn()

    def _transact(
        self, connection: Connection, timeout: float, work: Callable[[Connection], tuple[T, Operation | None]]
    ) -> T:
        committed = False
        try:
            transaction = connection.begin()
            self._guard(connection, timeout)
            result, operation = work(connection)
            if operation is not None:
                if not self._database.is_sqlite:
                    connection.execute(text("CLOSE workflow_guard"))
                replace_operation(connection, operation)
                with self._statement:
                    self._refuse_if_ended()
                    self._ours = True
                    transaction.commit()
                committed = True
            return result
        finally:
            self._after_statement()
            with self._statement:
                raw, self._sqlite = self._sqlite, None
                if raw and committed:
                    raw.set_authorizer(None)
                if not committed:
                    connection.invalidate()  # closing rolls back, whatever state the tool left it in

    def _guard(self, connection: Connection, timeout: float) -> None:
        """Keep the tool from ending the transaction itself, and from going on past its timeout."""
        if self._database.is_sqlite:
            raw: Any = connection.connection.driver_connection
            raw.set_authorizer(self._authorize)
            self._sqlite = raw
        else:
            connection.execute(_WRITABLE)
            connection.execute(_LIMITS, {"ms": str(max(1, min(round(timeout * 1000), 2**31 - 1)))})
            connection.execute(_GUARD, {"why": f": {_RULE}"})
        event.listen(connection, "before_cursor_execute", self._before_statement)
        event.listen(connection, "after_cursor_execute", self._after_statement)
        event.listen(connection, "begin", _refuse)
        connection.info[_ON_ERROR] = self._after_statement

    def _authorize(self, action: int, *_: object) -> int:
        return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_TRANSACTION and not self._ours else sqlite3.SQLITE_OK

    def _before_statement(self, *_: object) -> None:
        if not self._in_statement:
            self._in_statement = self._statement.acquire()
        try:
            self._refuse_if_ended()
        except InvalidRequestError:
            self._after_statement()
            raise

    def _after_statement(self, *_: object) -> None:
        if self._in_statement:
            self._in_statement = False
            self._statement.release()

    def _refuse_if_ended(self) -> None:
        if self._revoked or (self._sqlite and not self._sqlite.in_transaction):
            _refuse()

    def _end_turn(self) -> None:
        # What was committed stays so. The writer finds a displaced file too, before anything else can start.
        with suppress(FileDisplaced):
            self._turn.close()


class ToolConnections:
    """The connections of one process's transactional tools. None is opened until one is needed."""

    def __init__(self, database: Database) -> None:
        self.limit = 1 if database.is_sqlite else _POSTGRES_CONNECTIONS
        self._database = database
        self._engine: Engine | None = None

    def transaction(self) -> ToolTransaction:
        self._engine = self._engine or _tool_engine(self._database)
        return ToolTransaction(self._database, self._engine)

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()


def _tool_engine(database: Database) -> Engine:
    # The runtime bounds how many run at once. A tool that overran must not keep the next one from connecting.
    engine = database.writing_engine(max_overflow=-1, pool_pre_ping=True)
    event.listen(engine, "connect", _enforce_foreign_keys if database.is_sqlite else _begin_read_only)
    event.listen(engine, "handle_error", _statement_failed)
    return engine


def _enforce_foreign_keys(raw: sqlite3.Connection, _: object) -> None:
    # The tool could not do this itself: SQLite ignores it inside a transaction.
    raw.execute("PRAGMA foreign_keys=ON")


def _begin_read_only(raw: Any, _: object) -> None:
    raw.read_only = True


def _statement_failed(context: Any) -> None:
    if context.connection is not None and not context.connection.invalidated:
        context.connection.info.get(_ON_ERROR, lambda: None)()


def _refuse(*_: object) -> None:
    raise InvalidRequestError(_RULE)
