"""What a Postgres server says of itself. A hosted one may lack these functions, or refuse them."""

from contextlib import nullcontext
from typing import Any

from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError

# Postgres begins a new timeline whenever a standby is promoted, or a recovery stops at a point in time.
TIMELINE = "CAST(CAST('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8) AS bit(32)) AS int)"
# Of SQLite, and of a server that does not tell.
NO_TIMELINE = 0

# Not supported, not permitted, no such function, and not at this `wal_level`.
_REFUSALS = ("0A000", "42501", "42883", "55000")


def read_timeline(connection: Connection, *, in_transaction: bool) -> int:
    query = f"SELECT {TIMELINE} WHERE NOT pg_is_in_recovery()"
    return int(_unless_refused(connection, query, in_transaction) or NO_TIMELINE)


def read_system_id(connection: Connection, *, in_transaction: bool) -> str:
    """Empty if the server does not tell."""
    return str(_unless_refused(connection, "SELECT system_identifier FROM pg_control_system()", in_transaction) or "")


def _unless_refused(connection: Connection, query: str, in_transaction: bool) -> Any:
    try:
        with connection.begin_nested() if in_transaction else nullcontext():
            return connection.scalar(text(query))
    except DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) not in _REFUSALS:
            raise
        return None
