"""Statements whose rows travel as one JSON array, so that their text and their cost in Python do not grow with them."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any

from pydantic_core import to_json
from sqlalchemy import Connection, Table, TextClause, text

from workflow.common.text import Json

_LONG_CHARS = 50_000


def run(connection: Connection, statement: TextClause, given: list[Json]) -> set[str]:
    """Run a statement over these rows, and return the ids that it returns."""
    return {row[0] for row in fetch(connection, statement, given)}


def fetch(connection: Connection, statement: TextClause, given: list[Json]) -> Sequence[Any]:
    """Like `run`, for a statement that returns more than an id."""
    return connection.execute(statement, _parameters(given)).all() if given else ()


def add(connection: Connection, table: Table, given: list[Json]) -> None:
    """Insert these rows.

    Rows with a long `content` go singly, since SQLite copies a row of the array once for each of its columns.
    """
    for is_long, rows in groupby(given, lambda row: len(row.get("content") or "") > _LONG_CHARS):
        if is_long:
            for row in rows:
                connection.execute(table.insert(), row)
        else:
            connection.execute(_plain_insert(connection.dialect.name, table), _parameters([*rows]))


def put(connection: Connection, table: Table, given: list[Json]) -> None:
    """Insert these rows, or replace those with their keys."""
    if given:
        connection.execute(_upsert(connection.dialect.name, table), _parameters(given))


@cache
def _upsert(dialect: str, table: Table) -> TextClause:
    keys = ", ".join(each.name for each in table.primary_key)
    changing = ", ".join(f'"{each.name}" = excluded."{each.name}"' for each in table.c if not each.primary_key)
    return text(f"{insert(dialect, table)} ON CONFLICT ({keys}) DO UPDATE SET {changing}")


def _parameters(given: list[Json]) -> dict[str, str]:
    return {"rows": to_json(given).decode()}


@cache
def _plain_insert(dialect: str, table: Table) -> TextClause:
    return text(insert(dialect, table))


def rows(dialect: str, types: Mapping[str, Any]) -> str:
    """The array in the parameter `rows`, as a table named `r`."""
    if dialect == "sqlite":
        columns = ", ".join(f"json_extract(value, '$.{name}') AS \"{name}\"" for name in types)
        # Otherwise `value` is written out as text again for each column.
        return f"(WITH e AS MATERIALIZED (SELECT value FROM json_each(:rows)) SELECT {columns} FROM e) AS r"
    columns = ", ".join(f'"{name}" {kind}'.replace("DOUBLE", "float8") for name, kind in types.items())
    return f"json_to_recordset(CAST(:rows AS json)) AS r({columns})"


def types_of(table: Table) -> dict[str, Any]:
    return {column.name: column.type for column in table.c}


def insert(dialect: str, table: Table) -> str:
    """The SQL that inserts the array in the parameter `rows`."""
    names = ", ".join(f'"{column.name}"' for column in table.c)
    # SQLite needs a WHERE here to tell ON CONFLICT from a join's ON.
    return f"INSERT INTO {table.name} ({names}) SELECT {names} FROM {rows(dialect, types_of(table))} WHERE true"
