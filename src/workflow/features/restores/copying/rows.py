"""Reads whole rows of any table of the log, a page at a time."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import Column, Connection, Table, select, tuple_

from workflow.common.text import Json
from workflow.store.tasks import PAGE

Key = tuple[Any, ...]


def key_of(table: Table, row: Json) -> Key:
    return tuple(row[column.name] for column in table.primary_key)


def pages_of(connection: Connection, table: Table) -> Iterator[list[Json]]:
    first = query = select(table).order_by(*table.primary_key).limit(PAGE)
    while page := _as_dicts(connection, query):
        yield page
        query = first.where(tuple_(*table.primary_key) > tuple_(*key_of(table, page[-1])))


def rows_with(connection: Connection, column: Column[Any], values: Collection[Any]) -> list[Json]:
    """The rows that have one of these values, in the order of their keys."""
    table = column.table
    found = _as_dicts(connection, select(table).where(column.in_(values)))
    return sorted(found, key=lambda row: key_of(table, row))


def counterparts(connection: Connection, table: Table, page: Sequence[Json]) -> list[Json | None]:
    """For each of another log's rows, this log's row with the same key."""
    keys = [key_of(table, row) for row in page]
    # By column, since SQLite uses no index for a list of tuples.
    among = (column.in_({key[place] for key in keys}) for place, column in enumerate(table.primary_key))
    found = {key_of(table, row): row for row in _as_dicts(connection, select(table).where(*among))}
    return [found.get(key) for key in keys]


def differs(first: Json, second: Json, *but_for: str) -> bool:
    return first != second and any(first[name] != second[name] for name in first.keys() - but_for)


def _as_dicts(connection: Connection, query: Any) -> list[Json]:
    result = connection.execute(query)
    names = list(result.keys())
    return [dict(zip(names, row, strict=True)) for row in result.all()]
