"""A connection that notices a server gone silent. TCP cannot: a proxy that has stopped forwarding still answers it."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

from workflow.database.outages import is_too_silent

T = TypeVar("T")


class _Silence(psycopg.OperationalError):
    pass


class SilenceLimitedConnection(psycopg.Connection[Any]):
    """A connection that closes itself when `is_too_silent` says so."""

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        limit = is_too_silent.get()
        try:
            return super().wait(gen if limit is None else _watched(gen, limit), *args, **kwargs)
        except _Silence as silence:
            self.pgconn.finish()
            raise psycopg.OperationalError(*silence.args) from None


def _watched(exchange: PQGen[T], limit: Callable[[float], bool]) -> PQGen[T]:
    """The exchange, failing once the server has been silent for too long.

    psycopg resumes an exchange ten times a second, whether or not its socket is ready.
    """
    try:
        wanted, heard_at = next(exchange), time.monotonic()
        while True:
            if ready := (yield wanted):
                heard_at = time.monotonic()
            elif limit(silent_seconds := time.monotonic() - heard_at):
                raise _Silence(f"no reply for {silent_seconds:.0f} s")
            wanted = exchange.send(ready)
    except StopIteration as end:
        result: T = end.value
        return result


def connect(dialect: object, record: object, arguments: Any, options: Any) -> SilenceLimitedConnection:
    """Open a connection, for SQLAlchemy's `do_connect` event."""
    return SilenceLimitedConnection.connect(*arguments, **options)
