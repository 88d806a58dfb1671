"""Filters a query over the views, and streams its rows as plain JSON values, alike from both databases."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from inspect import cleandoc
from typing import Any

from sqlalchemy import text

from workflow.common.text import COST_DIGITS, Json
from workflow.database.connections import Database
from workflow.database.snapshots import ROWS_AT_ONCE, snapshot, snapshots
from workflow.store.query import AuditFilters, Spell, TaskQuery, name_filter, view_time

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
                given.append(f"v.{self.time} {comparison} {spell(name, view_time(name, moment))}")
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
        return round(float(value), COST_DIGITS if name.endswith("cost") else 3)
    return value.isoformat() if isinstance(value, date) else value
