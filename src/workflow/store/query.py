"""`TaskQuery`, the one way to choose tasks: it checks the filters that it is given, and turns them into SQL."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, Self, TypedDict

from sqlalchemy import Boolean, ColumnElement, bindparam, func, literal, select, text
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from workflow.common.codes import Status
from workflow.common.errors import InputError, check_keywords
from workflow.common.text import dumps, label, storable
from workflow.database.tables import IS_ERROR, operations, steps, tasks
from workflow.ledger.operation import OperationStatus
from workflow.store.effects_failed import HAS_EFFECTS_FAILED, IS_AMONG_EFFECTS_FAILED
from workflow.store.search import mentions

MAX_CONDITIONS = 50
_FIELD = re.compile(r'(context|metadata)(\.[^."\\\x00-\x1f\ud800-\udfff]+){1,20}')
# Postgres cannot read JSON that holds NUL or half a surrogate pair. A backslash that is itself escaped is passed over.
_ODD_ESCAPES = r"'(?<!\\)((\\\\)*)\\u(0000|d[89a-f][0-9a-f]{2})', '\1\\ufffd', 'g'"

IS_UNKNOWN = operations.c.status == OperationStatus.UNKNOWN.value
SHOWN_CONTENT = func.coalesce(steps.c.masked, steps.c.content)

Where = Mapping[str, str | int | float | bool]
Having = Literal["unknown", "effects_failed", "tool_errors"]
# Takes a name and a value, and returns the SQL that stands for the value: a parameter or a literal.
Spell = Callable[[str, str], str]


class Filters(TypedDict, total=False):
    """The keywords by which `list`, `resume` and the decisions choose tasks."""

    status: str | Iterable[str] | None
    agent: str | None
    tenant: str | None
    batch: str | None
    thread: str | None
    code: str | None  # a failure's code, or the reason for a block or a wait
    effects_failed: bool | None  # whether the task has left work undone
    older_than: float | timedelta | None  # seconds since the task was submitted
    newer_than: float | timedelta | None
    where: Where | None  # such as {"context.user": "u1"}


class AuditFilters(TypedDict, total=False):
    """The keywords of `audit` and `export`. The times are those of a report's rows, and not of their tasks."""

    since: datetime | timedelta | None  # a time (UTC if naive), or how long ago
    until: datetime | timedelta | None
    agent: str | None
    tenant: str | None
    batch: str | None
    tool: str | None
    where: Where | None


class FieldValue(NamedTuple):
    """One entry of the filter `where`: a field of a task's context or metadata, and the value that it must have."""

    path: tuple[str, ...]
    value: str  # text as it is, and anything else as JSON


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskQuery:
    """The tasks that match all that is given. Whatever comes from a user goes through `of` or `of_audit`."""

    statuses: Collection[Status] = ()
    agents: Collection[str] = ()
    tenant: str | None = None
    batch: str | None = None
    thread: str | None = None
    code: str | None = None  # of the failure, or the reason for a block or a wait
    effects_failed: bool | None = None
    created_before: float | None = None
    created_after: float | None = None
    finished_before: float | None = None
    unfinished: bool = False
    with_pruned: bool = False
    where: Sequence[FieldValue] = ()
    within: "TaskQuery | None" = None  # they must match this one too
    # The page's search.
    text: str | None = None  # `store/search.py` says where it is looked for
    any_code: str | None = None  # as `code`, or of an error that one of its calls gave
    having: Having | None = None

    @classmethod
    def of(cls, filters: Filters, now: float) -> Self:
        """The query for a user's filters, with ages counted back from `now`. Raises InputError."""
        check_keywords(filters, Filters, "filter")
        agent = name_filter(filters, "agent")
        return cls(
            statuses=_statuses(filters.get("status")),
            agents=[agent] if agent else (),
            tenant=name_filter(filters, "tenant"),
            batch=name_filter(filters, "batch"),
            thread=name_filter(filters, "thread"),
            code=name_filter(filters, "code"),
            effects_failed=_flag(filters, "effects_failed"),
            created_before=_time_at_age(filters, "older_than", now),
            created_after=_time_at_age(filters, "newer_than", now),
            where=_field_values(filters.get("where")),
        )

    @classmethod
    def of_audit(cls, filters: AuditFilters) -> Self:
        """The query for those of an audit's filters that choose tasks. Raises InputError."""
        check_keywords(filters, AuditFilters, "filter")
        agent = name_filter(filters, "agent")
        return cls(
            agents=[agent] if agent else (),
            tenant=name_filter(filters, "tenant"),
            batch=name_filter(filters, "batch"),
            where=_field_values(filters.get("where")),
        )

    def conditions(self) -> list[ColumnElement[bool]]:
        """The conditions for a query on the tasks' table."""
        found: list[ColumnElement[bool]] = [*map(_HasFieldValue, self.where)]
        found += self.within.conditions() if self.within else []
        found += [tasks.c[column].in_(values) for column, values in self._allowed_values().items()]
        if not self.with_pruned:
            found.append(tasks.c.prune_id.is_(None))
        if self.code is not None:
            found.append(tasks.c.code == self.code)
        if self.created_before is not None:
            found.append(tasks.c.created_at < self.created_before)
        if self.created_after is not None:
            found.append(tasks.c.created_at >= self.created_after)
        if self.finished_before is not None:
            found.append(tasks.c.finished_at < self.finished_before)
        if self.unfinished:
            # A cancelled task may still have a background response to cancel.
            found.append(tasks.c.finished_at.is_(None) | tasks.c.due_at.is_not(None) | tasks.c.worker.is_not(None))
        if self.effects_failed is not None:
            found.append(HAS_EFFECTS_FAILED if self.effects_failed else ~HAS_EFFECTS_FAILED)
        if self.having == "unknown":
            found.append(tasks.c.id.in_(select(operations.c.task_id).where(IS_UNKNOWN)))
        elif self.having == "effects_failed":
            found.append(IS_AMONG_EFFECTS_FAILED)
        elif self.having == "tool_errors":
            found.append(tasks.c.tool_errors > 0)
        if self.any_code:
            found.append(_has_any_code(self.any_code))
        if self.text:
            found.append(mentions(self.text))
        return found

    def conditions_on(self, task_id: ColumnElement[str]) -> list[ColumnElement[bool]]:
        """The conditions for a query on any other table or view, whose column `task_id` names a task.

        Each row's task is looked up, which suits a query that has few rows.
        """
        conditions = self.conditions()
        # Postgres would turn EXISTS into a join, and read all of the tasks for it.
        matching = select(literal(1)).where(tasks.c.id == task_id, *conditions).correlate_except(tasks)
        return [matching.scalar_subquery().is_not(None)] if conditions else []

    def view_conditions(self, task_id: str, spell: Spell, *, sqlite: bool) -> list[str]:
        """The conditions of a query from `of_audit`, as SQL text about the column `task_id` of any view.

        They read only the views, so that a role with no right to the tables can run them. The exception is `where`,
        which compares unmasked values.
        """
        found = []
        for column, values in self._allowed_values().items():
            matches = " OR ".join(f"{column} = {spell(column, value)}" for value in values)
            found.append(f"{task_id} IN (SELECT task_id FROM workflow_audit_tasks WHERE {matches})")
        for field in self.where:
            matches = _field_value_sql("p.id", field, spell, sqlite=sqlite)
            found.append(f"{task_id} IN (SELECT p.id FROM workflow_tasks p WHERE {matches})")
        return found

    def _allowed_values(self) -> dict[str, list[str]]:
        """The filters on columns that have the same name in the tasks' table and in their view."""
        names = {"tenant": self.tenant, "batch": self.batch, "thread": self.thread}
        found = {"status": [str(status) for status in self.statuses], "agent": list(self.agents)}
        found |= {column: [name] for column, name in names.items() if name is not None}
        return {column: values for column, values in found.items() if values}


EVERY_TASK = TaskQuery(with_pruned=True)


def name_filter(filters: Mapping[str, object], key: str) -> str | None:
    """A filter's name, as it would be stored. An empty one is refused, since dropping it would choose every task."""
    value = filters.get(key)
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise InputError(f"The filter {key} must be text that is not empty. Give a name, or leave it out.")
    return label(value)


def view_time(name: str, given: object) -> str:
    """A time in the form that the views' times have on SQLite, which Postgres reads too."""
    if not isinstance(given, datetime | timedelta):
        raise InputError(f"{name} must be a datetime, or a timedelta for how long ago.")
    try:
        moment = datetime.now(UTC) - given if isinstance(given, timedelta) else given
        utc = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except OverflowError:
        raise InputError(f"{name} lies outside the years 1 to 9999. Give a nearer time.") from None
    return utc.isoformat(" ", "milliseconds")


def _statuses(given: str | Iterable[str] | None) -> list[Status]:
    try:
        return [Status(each) for each in ([given] if isinstance(given, str) else given or ())]
    except (TypeError, ValueError):
        raise InputError(f"There is no status {given}. Use: {', '.join(Status)}.") from None


def _flag(filters: Mapping[str, object], key: str) -> bool | None:
    if not isinstance(value := filters.get(key), bool | None):
        raise InputError(f"The filter {key} must be True or False, not {value!r}.")
    return value


def _time_at_age(filters: Mapping[str, object], key: str, now: float) -> float | None:
    age = filters.get(key)
    if not isinstance(age, int | float | timedelta | None):
        raise InputError(f"The filter {key} must be a number of seconds or a timedelta, not {age!r}.")
    return None if age is None else now - (age.total_seconds() if isinstance(age, timedelta) else age)


def _field_values(where: object) -> list[FieldValue]:
    """The entries of the filter `where`. An empty one is refused, since dropping it would choose every task."""
    if where is None:
        return []
    if not (isinstance(where, Mapping) and 0 < len(where) <= MAX_CONDITIONS):
        raise InputError(f'where must hold 1 to {MAX_CONDITIONS} fields and values, such as {{"context.user": "u1"}}.')
    found = []
    for field, value in where.items():
        if not (isinstance(field, str) and _FIELD.fullmatch(field)):
            raise InputError(
                f"Tasks cannot be found by {field!r}. Name a field such as context.user or metadata.order."
            )
        if not isinstance(value, str | int | float) or not str(value).strip():
            raise InputError(f"The value for {field} is {value!r}. Give text that is not empty, a number or a boolean.")
        text = storable(value) if isinstance(value, str) else str(value).lower()
        found.append(FieldValue(tuple(field.split(".")), text))
    return found


def _has_any_code(code: str) -> ColumnElement[bool]:
    gave_it = select(steps.c.task_id).where(text(IS_ERROR), steps.c.code == code)
    return (tasks.c.code == code) | ((tasks.c.tool_errors > 0) & tasks.c.id.in_(gave_it))


def _field_value_sql(task_id: str, field: FieldValue, spell: Spell, *, sqlite: bool) -> str:
    """SQL that is true if the task whose id is in the column `task_id` was submitted with this value.

    It reads the real values, and so needs the tables. Only a submission that holds the value somewhere is parsed.
    """
    if sqlite:
        path = spell("path", "$" + "".join(f'."{name}"' for name in field.path))
        kind, scalar = f"json_type(w.content, {path})", f"CAST(json_extract(w.content, {path}) AS text)"
        value = f"CASE WHEN {kind} IN ('true', 'false') THEN {kind} ELSE {scalar} END"
    else:
        names = ", ".join(spell(f"name_{place}", name) for place, name in enumerate(field.path))
        value = f"json_extract_path_text(CAST(regexp_replace(w.content, {_ODD_ESCAPES}) AS json), {names})"
    holds = f"{'instr' if sqlite else 'strpos'}(w.content, {spell('json', dumps(field.value)[1:-1])}) > 0"
    return (
        f"EXISTS (SELECT 1 FROM workflow_steps w WHERE w.task_id = {task_id} AND w.seq = 1"
        f" AND CASE WHEN {holds} THEN {value} = {spell('value', field.value)} END)"
    )


class _HasFieldValue(ColumnElement[bool]):
    """`_field_value_sql` for a query on the tasks' table, in whichever dialect runs it."""

    inherit_cache = False
    type = Boolean()

    def __init__(self, field: FieldValue) -> None:
        self.field = field


@compiles(_HasFieldValue)
def _compile(element: _HasFieldValue, compiler: SQLCompiler, **options: Any) -> str:
    def spell(_: str, value: str) -> str:
        return compiler.process(bindparam(None, value), **options)

    return _field_value_sql("workflow_tasks.id", element.field, spell, sqlite=compiler.dialect.name == "sqlite")
