"""Keeps a second, blank log from being made by accident. It would repeat everything that the first has done."""

import os
from collections.abc import Collection

from sqlalchemy import Connection, text

from workflow.common.errors import DatabaseError
from workflow.database.connections import Database
from workflow.database.tables import VERSION_TABLE
from workflow.features.restores import witness

# A path that the server or the database gives to everyone, such as "$user", names no schema in particular.
_OTHER_SCHEMA = text("""
    SELECT n.nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relname = :table AND NOT EXISTS (
        SELECT 1 FROM pg_settings WHERE name = 'search_path' AND source IN ('client', 'user', 'database user'))
    ORDER BY 1 LIMIT 1
""")


def refuse_second_file(database: Database, apps: Collection[str]) -> None:
    if database.is_relative and not _in_a_test() and (others := witness.logs_of(apps)):
        raise DatabaseError(
            f"There is no log in {database}, but this app has one in {others[-1]}. A blank log would repeat its side "
            "effects. Name that one by its full URL. To start a second log on purpose, "
            f"run: workflow db upgrade --db {database}"
        )


def refuse_second_schema(connection: Connection, database: Database) -> None:
    if other := connection.scalar(_OTHER_SCHEMA, {"table": VERSION_TABLE}):
        raise DatabaseError(
            f"The schema {other} of {database} holds a log, which this role does not see. A second log would repeat "
            f"its side effects. To use it, grant the role that schema and add ?options=-csearch_path%3D{other} to "
            "the URL. To start a second log on purpose, name another schema in that way."
        )


def note_use(database: Database, apps: Collection[str]) -> None:
    if not _in_a_test():
        witness.note_apps(apps, str(database))


def _in_a_test() -> bool:
    """Tests make one log after another for the same app, and mean to."""
    return "PYTEST_CURRENT_TEST" in os.environ
