"""What the page reads, apart from timelines: the log at a glance, and the history of one operation.

Tasks and operations may be scanned. Steps are read only by key, masked and cut short.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import Connection, Integer, Row, case, cast, exists, func, select, text, tuple_

from workflow.audit.earlier import EarlierCall, read_earlier_calls
from workflow.audit.queries import plain_row
from workflow.audit.stats import LAST_STEP
from workflow.common.codes import ASKS_IF_SAME, FINISHED, AttemptOutcome, BlockReason, Status
from workflow.common.errors import NotFound
from workflow.common.text import Json
from workflow.database.tables import operations, steps, tasks
from workflow.log.codec import Kind
from workflow.loop.task import FailedEffect, earlier_operations
from workflow.store.effects_failed import read_effects_failed
from workflow.store.first_calls import as_run
from workflow.store.query import IS_CALL, IS_UNKNOWN, SHOWN_CONTENT, TaskQuery
from workflow.store.tasks import read_log

AnyRow: TypeAlias = "Row[*tuple[Any, ...]]"

# The most of one text that a page holds, and that a row does. One character more is read, to show that there is more.
EXCERPT_CHARS = 2000
PREVIEW_CHARS = 200
_READ_CHARS = EXCERPT_CHARS + 1
_OPERATION = f"""
    SELECT tool, substr(key, 1, {_READ_CHARS}) AS key, tenant, effect, status, attempts, settled_by, started_at,
      settled_at, task_id, substr(result, 1, {_READ_CHARS}) AS result,
      substr(final_arguments, 1, {_READ_CHARS}) AS arguments
    FROM workflow_audit_operations WHERE operation_id = :id"""
_COUNT = "SELECT count(*) AS calls FROM workflow_audit_calls WHERE operation_id = :id"
_CALLS = f"""
    SELECT c.task_id, t.status AS task_status, call_id, tool, called_at, ok, c.error_code, replayed,
      substr(final_arguments, 1, {_READ_CHARS}) AS arguments,
      CASE WHEN arguments <> final_arguments THEN substr(arguments, 1, {_READ_CHARS}) END AS asked,
      substr(output, 1, {_READ_CHARS}) AS output
    FROM workflow_audit_calls c JOIN workflow_audit_tasks t ON t.task_id = c.task_id
    WHERE operation_id = :id ORDER BY called_at, c.task_id, call_id LIMIT :size OFFSET :skipped"""
_ATTEMPTS = """
    SELECT task_id, call_id, attempt, worker, outcome, error_code, started_at, seconds
    FROM workflow_audit_attempts WHERE operation_id = :id ORDER BY attempt DESC LIMIT :size"""
_DECISIONS = f"""
    SELECT at, actor, action, verdict, substr(reason, 1, {_READ_CHARS}) AS reason
    FROM workflow_audit_decisions WHERE operation_id = :id
    UNION ALL
    SELECT at, worker, 'late success', CASE WHEN contradicts THEN 'contradiction' END, NULL
    FROM workflow_audit_late_results WHERE operation_id = :id
    ORDER BY at DESC LIMIT :size"""


@dataclass(frozen=True, slots=True)
class NeedCard:
    """Something that only a person can move on."""

    reason: BlockReason
    task_id: str
    task_status: Status
    tenant: str | None
    since: float
    message: str | None
    tool: str | None
    call_id: str | None
    call_seq: int | None
    arguments: str | None  # one character past EXCERPT_CHARS, if there are more
    operation_id: str | None
    attempt: int | None
    quiet_at: float | None
    last_seq: int
    trace: str | None  # of the exception that cut the attempt off
    earlier: Sequence[EarlierCall]  # those that the call may repeat


class TaskPage(NamedTuple):
    rows: Sequence[AnyRow]  # the newest first: each task's row, with its last step's `message` and `preview`
    total: int
    has_newer: bool
    has_older: bool
    effects_failed: Mapping[str, Sequence[FailedEffect]]  # by task


class Bucket(NamedTuple):
    """One bar of the chart: the tasks that ended in a span of time."""

    start: float
    clean: int
    with_tool_errors: int
    failed: int


def read_needs(
    connection: Connection, limit: int, task_id: str | None = None, *, operation_id: str | None = None
) -> dict[str, tuple[int, list[NeedCard]]]:
    """For each kind of need, how many there are, and the oldest few. An id narrows them to one task or operation."""
    mine = () if task_id is None else (tasks.c.id == task_id,)
    task = (tasks.c.id, tasks.c.status, tasks.c.tenant, tasks.c.last_seq)
    # An ended task is blocked on nothing, and nothing else will ever come back to its operation.
    ended = (
        select(*task, operations.c.id.label("operation_id"), operations.c.call_id, operations.c.tool)
        .add_columns(tasks.c.finished_at)
        .join_from(operations, tasks, tasks.c.id == operations.c.task_id)
        .where(IS_UNKNOWN, tasks.c.status.in_([status.value for status in FINISHED]), *mine)
    )
    blocked = select(*task).where(tasks.c.status == Status.BLOCKED.value, *mine)
    if operation_id is not None:
        ended = ended.where(operations.c.id == operation_id)
        blocked = blocked.where(exists().where(LAST_STEP, steps.c.operation_id == operation_id))
    by_reason = blocked.with_only_columns(tasks.c.code, func.count().label("tasks")).group_by(tasks.c.code)
    counts = {row.code: row.tasks for row in connection.execute(by_reason).all()}
    found = {}
    for reason in filter(counts.__contains__, BlockReason):
        oldest = blocked.where(tasks.c.code == reason.value).order_by(tasks.c.created_at, tasks.c.id).limit(limit)
        found[reason.value] = counts[reason], [_blocked(connection, row) for row in connection.execute(oldest).all()]
    counted = ended.add_columns(func.count().over().label("total")).order_by(tasks.c.finished_at, operations.c.id)
    if rows := connection.execute(counted.limit(limit)).all():
        needs = [_need(connection, BlockReason.OUTCOME_UNKNOWN, row, row, row.finished_at, None) for row in rows]
        found["ended"] = rows[0].total, needs
    return found


def _blocked(connection: Connection, task: AnyRow) -> NeedCard:
    columns = (steps.c.code, steps.c.at, steps.c.call_id, steps.c.operation_id, steps.c.name.label("tool"))
    message = func.substr(steps.c.message, 1, _READ_CHARS).label("message")
    halt = connection.execute(select(*columns, message).where(steps.c.task_id == task.id, steps.c.seq == task.last_seq))
    step = halt.one()
    return _need(connection, BlockReason(step.code), task, step, step.at, step.message)


def _need(
    connection: Connection, reason: BlockReason, task: AnyRow, about: AnyRow, since: float, message: str | None
) -> NeedCard:
    arguments = as_run(lambda step: func.substr(func.coalesce(step.c.masked, step.c.content), 1, _READ_CHARS))
    calls = select(as_run(lambda step: step.c.seq).label("seq"), steps.c.name, arguments.label("arguments"))
    call = connection.execute(
        calls.where(steps.c.task_id == task.id, steps.c.call_id == about.call_id, IS_CALL)
    ).first()
    attempted = select(operations.c.attempt, operations.c.quiet_at).where(operations.c.id == about.operation_id)
    attempt, quiet_at = connection.execute(attempted).first() or (None, None)
    earlier = earlier_operations(read_log(connection, task.id).state()) if reason in ASKS_IF_SAME else ()
    return NeedCard(
        reason=reason,
        task_id=task.id,
        task_status=Status(task.status),
        tenant=task.tenant,
        since=since,
        message=message,
        tool=call.name if call else about.tool,
        call_id=about.call_id,
        call_seq=call.seq if call else None,
        arguments=call.arguments if call else None,
        operation_id=about.operation_id,
        attempt=attempt,
        quiet_at=quiet_at,
        last_seq=task.last_seq,
        trace=read_trace(connection, task.id, about.call_id, attempt),
        earlier=read_earlier_calls(connection, earlier),
    )


def read_trace(connection: Connection, task_id: str, call_id: str | None, attempt: int | None) -> str | None:
    """The traceback of an attempt that raised. It was masked when it was stored."""
    ended = select(steps.c.trace).where(steps.c.task_id == task_id, steps.c.call_id == call_id)
    ended = ended.where(steps.c.kind == Kind.TOOL_FINISHED.value, steps.c.attempt == attempt)
    found: str | None = connection.scalar(ended.where(steps.c.status == AttemptOutcome.EXCEPTION.value))
    return found


def read_task_page(
    connection: Connection, search: TaskQuery, size: int, *, older_than: str | None, newer_than: str | None
) -> TaskPage:
    """One page of the matching tasks. It begins at a task, not an offset, so it holds still as more are added."""
    conditions, place = search.conditions(), (tasks.c.created_at, tasks.c.id)
    total = connection.execute(select(func.count()).select_from(tasks).where(*conditions)).scalar_one()
    edge = connection.execute(select(*place).where(tasks.c.id == (newer_than or older_than or ""))).first()
    backwards = bool(edge and newer_than)
    if edge:
        conditions.append(tuple_(*place) > tuple(edge) if backwards else tuple_(*place) < tuple(edge))
    newest_first = [column.desc() for column in place]
    picked = select(tasks.c.id).where(*conditions).order_by(*(place if backwards else newest_first))
    ids = connection.execute(picked.limit(size + 1)).scalars().all()
    message = func.substr(steps.c.message, 1, PREVIEW_CHARS + 1).label("message")
    preview = func.substr(SHOWN_CONTENT, 1, PREVIEW_CHARS + 1).label("preview")
    query = select(tasks, steps.c.kind, steps.c.name, message, preview).outerjoin(steps, LAST_STEP)
    rows = connection.execute(query.where(tasks.c.id.in_(ids[:size])).order_by(*newest_first)).all()
    more = len(ids) > size
    failed = read_effects_failed(connection, ids[:size])
    return TaskPage(
        rows, total, has_newer=more if backwards else bool(edge), has_older=backwards or more, effects_failed=failed
    )


def read_finishing_span(connection: Connection) -> tuple[float, float] | None:
    """When the first task and the last one finished. None if none has."""
    first, last = connection.execute(select(func.min(tasks.c.finished_at), func.max(tasks.c.finished_at))).one()
    return None if first is None else (first, last)


def read_throughput(connection: Connection, start: float, bucket_seconds: float, count: int) -> list[Bucket]:
    """Tasks by when they completed or failed."""
    position = (tasks.c.finished_at - start) / bucket_seconds
    # SQLite's cast rounds down, and Postgres's to the nearest.
    index = cast(position if connection.dialect.name == "sqlite" else func.floor(position), Integer).label("bucket")
    series = case((tasks.c.status == Status.FAILED.value, 2), (tasks.c.tool_errors > 0, 1), else_=0).label("series")
    query = select(index, series, func.count()).group_by("bucket", "series")
    query = query.where(tasks.c.finished_at.between(start, start + bucket_seconds * count))
    rows = connection.execute(query.where(tasks.c.status != Status.CANCELLED.value)).all()
    found = {(bucket, kind): number for bucket, kind, number in rows}
    return [
        Bucket(start + at * bucket_seconds, *(found.get((at, kind), 0) for kind in range(3))) for at in range(count)
    ]


def read_step_text(connection: Connection, task_id: str, seq: int) -> str | None:
    """All of one step's masked content, or else its message."""
    query = select(func.coalesce(SHOWN_CONTENT, steps.c.message)).where(steps.c.task_id == task_id, steps.c.seq == seq)
    found: str | None = connection.scalar(query)
    return found


@dataclass(frozen=True, slots=True)
class OperationHistory:
    """One operation, with every call, attempt and decision that concerned it."""

    operation: Json | None  # None if calls have named it, and none has started it
    call_count: int
    calls: list[Json]  # one page
    attempts: list[Json]  # the latest, as many as a page holds
    decisions: list[Json]  # likewise, with late results


def read_operation_history(connection: Connection, operation_id: str, size: int, skipped: int) -> OperationHistory:
    """The history, with `size` calls after the first `skipped`. All of it is masked. Raises NotFound."""

    def rows(query: str) -> list[Json]:
        values = {"id": operation_id, "size": size, "skipped": skipped}
        return [plain_row(row) for row in connection.execute(text(query), values).mappings().all()]

    operation, count, decisions = next(iter(rows(_OPERATION)), None), rows(_COUNT)[0]["calls"], rows(_DECISIONS)
    if operation is None and not count and not decisions:
        raise NotFound(f"There is no operation {operation_id}. Search for it, or for its key.")
    attempts = [
        row | {"trace": read_trace(connection, row["task_id"], row["call_id"], row["attempt"])}
        for row in rows(_ATTEMPTS)
    ]
    return OperationHistory(operation, count, rows(_CALLS), attempts[::-1], decisions[::-1])
