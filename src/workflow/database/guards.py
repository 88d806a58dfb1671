"""The triggers that keep steps and events append-only. The migration that made them says what they should be."""

import time
from collections.abc import Iterator
from functools import cache
from typing import Any

from sqlalchemy import Connection, Table, text

from workflow.common.errors import Command, DatabaseError
from workflow.database.connections import Database, origin
from workflow.database.schema import alembic_config
from workflow.database.tables import events, steps

RESTORE_GUARDS = "restore_guards"

_MADE_BY = "0003"
# Postgres's flags for when a trigger fires: before, for each row or statement, and on which change.
_POSTGRES_TYPES = {"update": 19, "delete": 11, "truncate": 34}
_POSTGRES_TRIGGERS = text("""
    SELECT t.tgname, t.tgtype, p.prosrc FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
    WHERE t.tgrelid = to_regclass(:table) AND t.tgenabled IN ('O', 'A') AND t.tgqual IS NULL
        AND CAST(t.tgattr AS text) = ''
""")
_SQLITE_TRIGGERS = text("SELECT sql FROM sqlite_master WHERE type = 'trigger' AND tbl_name = :table")


def broken_guards(connection: Connection) -> list[str]:
    """The names of the triggers that are missing, switched off or changed."""
    return [name for table in (steps, events) for name in _broken(connection, table)]


def require_intact(database: Database) -> None:
    if broken := database.read(broken_guards):
        raise DatabaseError(
            f"The append-only triggers {', '.join(broken)} of {database} are missing or changed. "
            "Find out who changed them, and restore them with:",
            Command("db upgrade"),
        )


def restore_if_broken(database: Database) -> list[str]:
    """Make the triggers anew if any is broken, and return the names of those that were.

    That is logged, since it would otherwise wipe out the evidence.
    """
    if broken := database.read(broken_guards):
        event = {"at": time.time(), "actor": "db upgrade", "action": RESTORE_GUARDS, "origin": origin(database)}
        engine = database.writing_engine()
        try:
            with database.plain_errors(), database.write_turn(), engine.begin() as connection:
                restore_guards(connection)
                connection.execute(events.insert().values(event | {"status": ", ".join(broken)}))
        finally:
            engine.dispose()
    return broken


def restore_guards(connection: Connection) -> None:
    drop_guards(connection)
    make = _migration().sqlite_guards if connection.dialect.name == "sqlite" else _migration().postgres_guards
    for table in steps, events:
        for statement in make(table.name, table.c.keys()):
            connection.execute(text(statement.replace(":", r"\:")))


def drop_guards(connection: Connection) -> None:
    """Call `restore_guards` in the same transaction. On Postgres, only the tables' owner may."""
    for table in steps, events:
        dropped = [f"TRIGGER IF EXISTS {table.name}_no_{change}" for change in ("update", "delete", "replace")]
        if connection.dialect.name != "sqlite":
            dropped = [f"TRIGGER IF EXISTS {table.name}_no_{change} ON {table.name}" for change in _POSTGRES_TYPES]
            dropped.append(f"FUNCTION IF EXISTS {table.name}_guard CASCADE")
        for each in dropped:
            connection.execute(text(f"DROP {each}"))


def _broken(connection: Connection, table: Table) -> Iterator[str]:
    given, columns = {"table": table.name}, table.c.keys()
    if connection.dialect.name == "sqlite":
        found = set(connection.scalars(_SQLITE_TRIGGERS, given))
        yield from (sql.split()[2] for sql in _migration().sqlite_guards(table.name, columns) if sql not in found)
    else:
        found = {tuple(row) for row in connection.execute(_POSTGRES_TRIGGERS, given)}
        body = _migration().postgres_guard_body(table.name, columns)
        names = {f"{table.name}_no_{change}": kind for change, kind in _POSTGRES_TYPES.items()}
        yield from (name for name, kind in names.items() if (name, kind, body) not in found)


@cache
def _migration() -> Any:
    from alembic.script import ScriptDirectory

    return ScriptDirectory.from_config(alembic_config(None)).get_revision(_MADE_BY).module
