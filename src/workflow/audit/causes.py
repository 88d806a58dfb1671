"""What went wrong, counted by cause, and `CauseQuery`, which lists just the tasks that such a count stands for."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sqlalchemy import (
    CTE,
    ColumnElement,
    Connection,
    FromClause,
    Select,
    Subquery,
    case,
    column,
    exists,
    func,
    literal_column,
    select,
    table,
    text,
    tuple_,
)

from workflow.audit.excerpts import PREVIEW_CHARS
from workflow.audit.stats import LAST_STEP, PAUSES
from workflow.common.codes import Role, Status
from workflow.database.tables import IS_COUNTED_OUTPUT, IS_ERROR, operations, steps, tasks
from workflow.ledger.operation import FAILED
from workflow.log.codec import Kind
from workflow.log.steps import OutputStatus
from workflow.store.query import EVERY_TASK, IS_UNKNOWN, TaskQuery
from workflow.store.search import mentions_besides

_IS_OUTPUT = steps.c.kind == Kind.FUNCTION_CALL_OUTPUT.value
_IS_ERROR = text(IS_ERROR)
_LEFT_UNDONE = table("workflow_audit_effects_failed", *map(column, ("task_id", "tool", "error_code")))


class Period(NamedTuple):
    """A span of time, without its end. Either may be left open."""

    start: float | None = None
    end: float | None = None

    def conditions(self, at: ColumnElement[float]) -> list[ColumnElement[bool]]:
        return ([] if self.start is None else [at >= self.start]) + ([] if self.end is None else [at < self.end])


ALWAYS = Period()


class Cause(NamedTuple):
    tool: str | None
    code: str | None  # None for an unknown outcome
    tasks: int
    calls: int | None  # None where only tasks are counted
    task_id: str  # of one of them


def _rank(task: FromClause) -> ColumnElement[Any]:
    """The order of `RowTasks.newest`. A redo's id is longer than its row's, and sorts after the earlier redos'."""
    return tuple_(case((task.c.status == Status.CANCELLED.value, 0), else_=1), func.length(task.c.id), task.c.id)


_other = tasks.alias("other")
_ROW = func.coalesce(tasks.c.redo_of, tasks.c.id)
_OUTRANKS = exists().where(_other.c.batch + "" == tasks.c.batch, _rank(_other) > _rank(tasks))
# Whether it is the one task that speaks for a row of its batch.
_IS_ROW = (
    tasks.c.caller_id.is_(None)
    & ~_OUTRANKS.where(_other.c.redo_of == _ROW)
    & (tasks.c.redo_of.is_(None) | ~_OUTRANKS.where(_other.c.id == tasks.c.redo_of))
)


@dataclass(frozen=True, slots=True, kw_only=True)
class CauseQuery(TaskQuery):
    """A `TaskQuery` with the filters that the pages' counts link to."""

    rows_only: bool = False  # leaves out children, and the tasks that a redo has replaced
    undone: bool = False  # an effect of it has been undone, or is being undone
    paused_for: str | None = None  # the name of a client or a tool that is down
    # Only those with an error from this tool, with this code. With `having`, with an unknown outcome or work undone.
    tool: str | None = None
    tool_code: str | None = None
    period: Period = ALWAYS  # of that error or that attempt

    def conditions(self) -> list[ColumnElement[bool]]:
        # A tool's cause implies `having`, which would be worked out a second time.
        found = TaskQuery.conditions(replace(self, having=None) if self.tool else self)
        if self.rows_only:
            found.append(_IS_ROW)
        if self.undone:
            undone = _with_callers(_undone(), only_completed=True)
            found.append(_is_of_rows(select(undone.c.row)))
        if self.paused_for:
            is_held = exists().where(LAST_STEP, steps.c.status == self.paused_for)
            found += [tasks.c.code.in_(PAUSES), tasks.c.due_at.is_not(None), is_held]
        if self.tool:
            found.append(self._has_cause())
        return found

    def _has_cause(self) -> ColumnElement[bool]:
        if self.having == "unknown":
            of_tool = (operations.c.tool == self.tool, *self.period.conditions(operations.c.started_at))
            return tasks.c.id.in_(select(operations.c.task_id).where(IS_UNKNOWN, *of_tool))
        if self.having == "effects_failed":
            left = _left_undone(self.within or EVERY_TASK)
            rows = select(left.c.row).where(left.c.tool == self.tool)
            return _is_of_rows(rows.where(left.c.error_code == self.tool_code) if self.tool_code else rows)
        gave = exists().where(steps.c.task_id == tasks.c.id, _IS_ERROR, steps.c.name == self.tool)
        gave = gave.where(*self.period.conditions(steps.c.at))
        return (tasks.c.tool_errors > 0) & (gave.where(steps.c.code == self.tool_code) if self.tool_code else gave)


def is_found_besides(connection: Connection, text: str, task_id: str, seqs: Collection[int]) -> bool:
    """Whether a search for the text would find the task without these steps."""
    return connection.scalar(select(tasks.c.id).where(mentions_besides(text, task_id, seqs))) is not None


def _is_of_rows(firsts: "Select[Any]") -> ColumnElement[bool]:
    """Whether a task is one of these, or a redo of one."""
    return tasks.c.id.in_(select(_with_redos(firsts).c.id))


def _with_redos(found: "Select[*tuple[Any, ...]]") -> Subquery:
    """The rows of `found`, once for the task in their column `row` and once for each of its redos, which `id` names.

    A join on either column with OR would have no index to use.
    """
    rows, redo = found.cte(), tasks.alias()
    of_redos = select(redo.c.id, rows).join_from(rows, redo, redo.c.redo_of == rows.c.row)
    return select(rows.c.row.label("id"), rows).union_all(of_redos).subquery()


def _with_callers(found: "Select[*tuple[Any, ...]]", *, only_completed: bool = False) -> CTE:
    """The rows of `found`, whose first column names a task, once for it and once for each task that it is a child of.

    The column `row` has that task's id or, for a redo, the id of its row's first task.
    """
    seeds, task = found.subquery(), tasks.alias()
    task_id, *others = seeds.c
    own = [func.coalesce(task.c.redo_of, task.c.id).label("row"), task.c.caller_id, task.c.role, task.c.status]
    line = select(*own, *others).join_from(seeds, task, task.c.id == task_id).cte(recursive=True, nesting=True)
    callers = select(*own, *(line.c[each.name] for each in others)).join_from(line, task, task.c.id == line.c.caller_id)
    callers = callers.where(line.c.role == Role.CHILD.value)
    return line.union(callers.where(line.c.status == Status.COMPLETED.value) if only_completed else callers)


def _left_undone(scope: TaskQuery) -> CTE:
    return _with_callers(select(_LEFT_UNDONE).where(*scope.conditions_on(_LEFT_UNDONE.c.task_id)))


def _undone() -> "Select[Any]":
    """The tasks that `read_undone` finds results in. This starts from the undos, which are few, and not from tasks."""
    undo, plan = operations.alias(), steps.alias()
    is_live = exists().where(undo.c.id == operations.c.undo_id, undo.c.status != FAILED.value)
    undone = select(operations.c.id).where(operations.c.undo_id.is_not(None), is_live)
    was_told = exists().where(
        steps.c.task_id == plan.c.task_id,
        steps.c.operation_id == plan.c.operation_id,
        _IS_OUTPUT,
        steps.c.status != OutputStatus.ERROR.value,
    )
    is_plan = (plan.c.kind == Kind.TOOL_PLANNED.value) | (plan.c.kind == Kind.DECISION.value)
    return select(plan.c.task_id).where(is_plan, plan.c.operation_id.in_(undone), was_told)


class Standing(NamedTuple):
    """The tasks that have one status and one code."""

    status: str
    code: str | None
    tasks: int
    with_tool_errors: int
    task_id: str  # of one of them


def read_standings(connection: Connection, query: TaskQuery) -> list[Standing]:
    """The commonest first."""
    groups = (tasks.c.status, tasks.c.code)
    figures = (func.count(), func.count().filter(tasks.c.tool_errors > 0), func.min(tasks.c.id))
    rows = connection.execute(select(*groups, *figures).where(*query.conditions()).group_by(*groups))
    return sorted((Standing._make(row) for row in rows), key=lambda each: (-each.tasks, each.code or ""))


def read_left_undone(connection: Connection, query: TaskQuery) -> list[Cause]:
    """Why the tasks left work undone. It leaves out what failed in a child that is not in `query.within`."""
    left = _with_redos(select(_left_undone(query.within or EVERY_TASK)))
    groups = (left.c.tool, left.c.error_code)
    counted = select(*groups, func.count(left.c.id.distinct()), func.min(left.c.id)).group_by(*groups)
    rows = connection.execute(counted.where(*query.conditions_on(left.c.id)))
    return _commonest_first(Cause(tool, code, count, None, id) for tool, code, count, id in rows)


def read_tool_errors(connection: Connection, query: TaskQuery, period: Period = ALWAYS) -> list[Cause]:
    """The errors that the tasks' calls were answered with."""
    groups = (steps.c.name, steps.c.code)
    counted = select(*groups, func.count(steps.c.task_id.distinct()), func.count(), func.min(steps.c.task_id))
    counted = counted.where(_IS_ERROR, *period.conditions(steps.c.at), *query.conditions_on(steps.c.task_id))
    return _commonest_first(Cause(*row) for row in connection.execute(counted.group_by(*groups)))


def read_unknown_outcomes(connection: Connection, query: TaskQuery, period: Period) -> list[Cause]:
    """By tool, the operations that nobody has settled yet. A tool that raises or hangs gives these, and no error."""
    task_id, tool = operations.c.task_id, operations.c.tool + literal_column("''")  # or SQLite reads them all by tool
    counted = select(tool, func.count(task_id.distinct()), func.count(), func.min(task_id)).group_by(tool)
    counted = counted.where(IS_UNKNOWN, *period.conditions(operations.c.started_at), *query.conditions_on(task_id))
    return _commonest_first(Cause(row[0], None, *row[1:]) for row in connection.execute(counted))


def count_answered_calls(connection: Connection, query: TaskQuery, period: Period) -> dict[str, int]:
    """By tool, the calls that were given a result or an error."""
    counted = select(steps.c.name, func.count()).where(text(IS_COUNTED_OUTPUT), *period.conditions(steps.c.at))
    if conditions := query.conditions():
        counted = counted.join_from(steps, tasks, tasks.c.id == steps.c.task_id).where(*conditions)
    return {row[0]: row[1] for row in connection.execute(counted.group_by(steps.c.name))}


def read_error_message(connection: Connection, cause: Cause) -> tuple[int, str | None]:
    """The number of such an error's step in the cause's task, and the start of its masked message."""
    found = select(steps.c.seq, func.substr(steps.c.message, 1, PREVIEW_CHARS + 1)).order_by(steps.c.seq).limit(1)
    of_cause = (steps.c.task_id == cause.task_id, _IS_ERROR, steps.c.name == cause.tool, steps.c.code == cause.code)
    seq, message = connection.execute(found.where(*of_cause)).one()
    return seq, message


def _commonest_first(causes: Iterable[Cause]) -> list[Cause]:
    return sorted(causes, key=lambda each: (-(each.calls or each.tasks), each.tool or "", each.code or ""))
