"""For a log that shares its database with an app's own tables."""

from sqlalchemy import Connection, text

from workflow.common.errors import DatabaseError
from workflow.database.tables import VERSION_TABLE, metadata

# Dropping the tables leaves the views behind on SQLite, and with CASCADE on Postgres, the triggers' functions.
_SIGNS_OF_A_LOG = {"workflow_audit_steps", "workflow_steps_guard", "workflow_steps"}
_NAMES_SQLITE = text("SELECT name FROM sqlite_master WHERE name LIKE 'workflow%'")
_NAMES_POSTGRES = text("""
    SELECT relname FROM pg_class WHERE starts_with(relname, 'workflow_') AND pg_table_is_visible(oid)
    UNION SELECT proname FROM pg_proc WHERE proname = 'workflow_steps_guard' AND pg_function_is_visible(oid)
""")


def outside_the_log(name: str | None, type_: str, parent_names: object) -> bool:
    """For Alembic's `include_name`. Without it, an app's `--autogenerate` writes a migration that drops the log."""
    return type_ != "table" or not (name == VERSION_TABLE or name in metadata.tables)


def names_in(connection: Connection) -> set[str]:
    """In one statement, so that a log that is being created is seen whole or not at all."""
    return set(connection.scalars(_NAMES_SQLITE if connection.dialect.name == "sqlite" else _NAMES_POSTGRES).all())


def check_nothing_dropped(names: set[str], *, has_revision: bool) -> None:
    """A new log in the place of a dropped one would repeat every side effect."""
    missing = sorted({VERSION_TABLE, *metadata.tables} - names)
    if missing and (has_revision or names & _SIGNS_OF_A_LOG):
        raise DatabaseError(
            f"This database held a log, but its tables have been dropped: {', '.join(missing)}. An app's own "
            "`alembic revision --autogenerate` does that unless it is given include_name=workflow.outside_the_log. "
            "Restore the log from a backup. To start afresh, use another database."
        )
