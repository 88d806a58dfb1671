"""Keeps a second, blank log from being made by accident. It would repeat everything that the first has done."""

import os
from collections.abc import Collection

from workflow.common.errors import DatabaseError
from workflow.database.connections import Database
from workflow.features.restores import witness


def refuse_second_file(database: Database, apps: Collection[str]) -> None:
    if database.is_relative and not _in_a_test() and (others := witness.logs_of(apps)):
        raise DatabaseError(
            f"There is no log in {database}, but this app has one in {others[-1]}. A blank log would repeat its side "
            "effects. Name that one by its full URL. To start a second log on purpose, "
            f"run: workflow db upgrade --db {database}"
        )


def note_use(database: Database, apps: Collection[str]) -> None:
    if not _in_a_test():
        witness.note_apps(apps, str(database))


def _in_a_test() -> bool:
    """Tests make one log after another for the same app, and mean to."""
    return "PYTEST_CURRENT_TEST" in os.environ
