"""Checks the database's revision, and runs the migrations."""

import logging
from collections.abc import Collection
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from sqlalchemy import Connection, text

from workflow.common.errors import DatabaseError
from workflow.database.connections import URL_VARIABLE, Database
from workflow.database.outages import silence_limited
from workflow.database.sharing import check_nothing_dropped, names_in
from workflow.database.tables import VERSION_TABLE
from workflow.features.restores import second_logs

if TYPE_CHECKING:
    from alembic.config import Config

# Stated here so that opening a database does not import Alembic. Revisions are numbered in order.
REVISION = "0003"

_ADVISORY_LOCK = int.from_bytes(b"workflow")
_alembic_is_global = Lock()

logger = logging.getLogger("workflow")


def revision_of(database: Database) -> str | None:
    """None for a database with no log. Creates nothing, and does not wait for a database that is away."""
    with database.plain_errors():
        if database.path and not database.path.exists():
            return None
        if database.is_sqlite:
            return database.read(_stored_revision)
        with silence_limited(), database.readers.connect() as connection:
            return _stored_revision(connection)


def ensure_current(database: Database, *, set_up: bool, apps: Collection[str] = ()) -> None:
    found = revision_of(database)
    # A rerun from another directory must not start a blank log and repeat everything.
    if found is None and set_up and not database.is_default:
        second_logs.refuse_second_file(database, apps)
        if upgrade(database) is None:
            logger.warning("Created a new log in %s.", database)
    elif found is None:
        raise DatabaseError(
            f"There is no log in {database}. If yours is elsewhere, name it with --db or {URL_VARIABLE}. "
            "To start a new one here, run: workflow db upgrade"
        )
    elif found != REVISION:
        _refuse_newer(database, found)
        raise DatabaseError(
            f"The database {database} is at revision {found}, but this release needs {REVISION}. "
            "Run: workflow db upgrade"
        )


def upgrade(database: Database) -> str | None:
    """Bring the database to this release's revision in one transaction. Returns the revision that it had."""
    from alembic import command

    engine = database.writing_engine()

    def migrate() -> str | None:
        with _alembic_is_global, database.write_turn(), engine.begin() as connection:
            if not database.is_sqlite:
                _lock_postgres(connection, database)
            found = _stored_revision(connection)
            if found is not None:
                _refuse_newer(database, found)
            elif not database.is_sqlite:
                second_logs.refuse_second_schema(connection, database)
            command.upgrade(alembic_config(connection), "head")
            return found

    try:
        revision_of(database)
        return database.patiently(migrate)
    finally:
        engine.dispose()


def alembic_config(connection: Connection | None) -> "Config":
    from alembic.config import Config

    package = Path(__file__).parents[1]
    # The wheel carries the migrations inside the package; a checkout keeps them at its root.
    folder = package / "migrations" if (package / "migrations").is_dir() else package.parents[1] / "migrations"
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    return config


def _lock_postgres(connection: Connection, database: Database) -> None:
    connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _ADVISORY_LOCK})
    encoding = connection.scalar(text("SHOW server_encoding"))
    if encoding != "UTF8":
        raise DatabaseError(f"{database} has the encoding {encoding}. Create the database with ENCODING 'UTF8'.")


def _stored_revision(connection: Connection) -> str | None:
    names = names_in(connection)
    found: str | None = None
    if VERSION_TABLE in names:
        found = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if found in (None, REVISION):
        check_nothing_dropped(names, has_revision=found is not None)
    return found


def _refuse_newer(database: Database, found: str) -> None:
    if not (found.isdigit() and found <= REVISION):
        raise DatabaseError(
            f"The database {database} is at revision {found}, newer than this release's {REVISION}. "
            "Upgrade the package, from where you installed it."
        )
