"""Filters a query over the views, and streams its rows as plain JSON values, alike from both databases."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from inspect import cleandoc
from itertools import chain
from typing import Any

from sqlalchemy import Connection, Engine, Select, text

from workflow.common.errors import InputError
from workflow.common.text import COST_DIGITS, Json
from workflow.database.connections import Database
from workflow.store.query import AuditFilters, Spell, TaskQuery, name_filter

# A row can hold megabytes, and a round trip for this many costs little.
ROWS_AT_ONCE = 200
_BOOLEANS = ("ok", "replayed", "contradicts")
_OF_THE_TOOL = "v.tool = {}"
_OF_ITS_CALLERS = "v.task_id IN (SELECT task_id FROM workflow_audit_steps WHERE kind = 'function_call' AND name = {})"


@dataclass(frozen=True, slots=True)
class Report:
    """A query over the views. `sql` names the filtered view `v`, and has `{filters}` after a WHERE condition."""

    about: str
    sql: str
    time: str  # the column that `since` and `until` apply to
    has_tool: bool = False  # otherwise the tool filter picks the tasks that called it

    def printed(self, filters: AuditFilters, *, sqlite: bool) -> str:
        """The SQL with the filters' values written in, to copy and adapt."""
        return self._filtered(filters, lambda _, value: "'" + value.replace("'", "''") + "'", sqlite) + ";"

    def bound(self, filters: AuditFilters, *, sqlite: bool) -> tuple[str, dict[str, str]]:
        """The SQL with parameters, and their values."""
        values: dict[str, str] = {}

        def parameter(name: str, value: str) -> str:
            values[name := f"{name}_{len(values)}"] = value
            return f":{name}"

        return self._filtered(filters, parameter, sqlite), values

    def _filtered(self, filters: AuditFilters, spell: Spell, sqlite: bool) -> str:
        query, given = TaskQuery.of_audit(filters), []
        for name, comparison in (("since", ">="), ("until", "<")):
            if (moment := filters.get(name)) is not None:
                given.append(f"v.{self.time} {comparison} {spell(name, _moment(name, moment))}")
        given += query.view_conditions("v.task_id", spell, sqlite=sqlite)
        if tool := name_filter(filters, "tool"):
            given.append((_OF_THE_TOOL if self.has_tool else _OF_ITS_CALLERS).format(spell("tool", tool)))
        return cleandoc(self.sql).format(filters="".join(f"\n  AND {condition}" for condition in given))


class Rows:
    """A query's rows, as dicts, from one snapshot. They can be read once."""

    def __init__(self, database: Database, report: Report, filters: AuditFilters) -> None:
        self._stream = _stream(database, *report.bound(filters, sqlite=database.is_sqlite))
        self.columns = list(next(self._stream))

    def __iter__(self) -> Iterator[Json]:
        return self._stream


@contextmanager
def snapshots(database: Database) -> Iterator[Engine]:
    """Connections for long reads, so that those never take one that a worker needs."""
    engine = database.engine(pool_size=1, **({} if database.is_sqlite else {"isolation_level": "REPEATABLE READ"}))
    try:
        with database.plain_errors():
            yield engine
    finally:
        engine.dispose()


@contextmanager
def snapshot(engine: Engine) -> Iterator[Connection]:
    """A connection whose reads all see the log at one moment. It holds no lock that a writer waits for."""
    with engine.connect() as connection:
        # Postgres would otherwise plan a cursor for its first rows alone.
        connection.exec_driver_sql("BEGIN" if engine.name == "sqlite" else "SET LOCAL cursor_tuple_fraction = 1")
        yield connection


def streamed(connection: Connection, query: Select[Any]) -> Iterator[tuple[Any, ...]]:
    """A query's rows as plain tuples, fetched a few at a time."""
    result = connection.execute(query, execution_options={"yield_per": ROWS_AT_ONCE})
    return map(tuple, chain.from_iterable(result.partitions()))


def plain_row(row: Mapping[Any, Any]) -> Json:
    """A view's row as JSON values, alike from both databases."""
    return {str(name): _plain(name, value) for name, value in row.items()}


def _stream(database: Database, sql: str, values: dict[str, str]) -> Iterator[Json]:
    """Yield a row that holds only the columns' names, and then the query's rows."""
    with (
        snapshots(database) as engine,
        snapshot(engine) as connection,
        connection.execute(text(sql), values, execution_options={"yield_per": ROWS_AT_ONCE}) as result,
    ):
        names = list(result.keys())
        yield dict.fromkeys(names)
        for row in result:
            yield {name: _plain(name, value) for name, value in zip(names, row, strict=True)}


def _plain(name: str, value: Any) -> Any:
    if value is None:
        return None
    if name == "at" or name.endswith("_at"):
        return (value.replace(" ", "T") if isinstance(value, str) else value.isoformat(timespec="milliseconds")) + "Z"
    if name in _BOOLEANS:
        return bool(value)
    if isinstance(value, Decimal | float):
        return round(float(value), COST_DIGITS if name == "cost" else 3)
    return value.isoformat() if isinstance(value, date) else value


def _moment(name: str, given: object) -> str:
    """A time in the form that the views' times have on SQLite, which Postgres reads too."""
    if not isinstance(given, datetime | timedelta):
        raise InputError(f"{name} must be a datetime, or a timedelta for how long ago.")
    try:
        moment = datetime.now(UTC) - given if isinstance(given, timedelta) else given
        utc = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except OverflowError:
        raise InputError(f"{name} lies outside the years 1 to 9999. Give a nearer time.") from None
    return utc.isoformat(" ", "milliseconds")
