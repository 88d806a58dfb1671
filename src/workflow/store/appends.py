"""The one write that advances tasks. It takes the same few statements however many tasks a commit serves."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from sqlalchemy import Connection, TextClause, text

from workflow.common.clock import Moment
from workflow.common.codes import Status
from workflow.common.errors import DecisionRefused, DefinitionError, NotFound
from workflow.common.text import Json
from workflow.database import bulk, queue, tables
from workflow.features.batch_api import job_requests
from workflow.features.batches import named_batches
from workflow.features.undo.storage import Reliance, rely_on
from workflow.ledger import deliveries, lookalikes, waiters
from workflow.ledger.operation import FAILED, Operation
from workflow.ledger.storage import Stale, swap_operations
from workflow.log.codec import encode
from workflow.log.steps import ResponseReceived, Step

_ACCEPTED_AT = text("SELECT accepted_at FROM workflow_keyed_tools WHERE agent = :agent AND tool = :tool")


class Appended(Enum):
    STORED = auto()
    DECLINED = auto()  # stored, all but the start: its operation is not at the version before, or has a lookalike
    FENCED = auto()  # nothing stored: the task has another driver, or for a new task, the id is taken


class Release(NamedTuple):
    """Gives the task up. With an operation, the task is woken when that is no longer at the version."""

    status: Status
    code: str | None = None
    due_at: float | None = None
    operation_id: str | None = None
    operation_version: int | None = None
    finished_at: float | None = None
    wake_at: float | None = None


class Opening(NamedTuple):
    """An attempt's first step and the operation's version that it makes. They are stored together or left out."""

    step: Step
    operation: Operation
    unless_lookalike: bool


class Registered(NamedTuple):
    """A keyed tool's row, as it was when this process started."""

    agent: str
    tool: str
    accepted_at: float | None


class ChildOutcome(NamedTuple):
    """A child's outcome, which is delivered in the commit that ends it."""

    report: deliveries.Report
    actor: str
    now: Moment


@dataclass(slots=True)
class Append:
    task_id: str
    token: int
    after_seq: int
    steps: Sequence[Step]
    tool_errors: int = 0
    operations: Sequence[Operation] = ()
    start: Opening | None = None
    release: Release | None = None
    new_task: Json = field(default_factory=dict)
    events: Sequence[Json] = ()
    keyed_by: Collection[Registered] = ()  # the tools whose keys gave the operations that it plans
    mask_earlier: Callable[[Connection], None] | None = None
    batch: str | None = None  # which its responses are charged to
    also_watched: Mapping[str, int] | None = None  # versions, by operation
    reliances: Sequence[Reliance] = ()
    new_tasks: Sequence["Append"] = ()  # that this one starts
    answer: ChildOutcome | None = None
    let_next_in: Callable[[Connection], list[str]] | None = None  # if it ends a task of a thread
    woken: Sequence[str] = ()  # set by the write: the tasks that it made due

    @property
    def last_seq(self) -> int:
        return self.after_seq + len(self.steps) + (self.start is not None)


def append_all(connection: Connection, appends: list[Append]) -> list[Appended]:
    if len({append.task_id for append in appends}) < len(appends):
        return [append_all(connection, [append])[0] for append in appends]
    sql = _statements(connection.dialect.name)
    ordered = sorted(appends, key=lambda append: append.task_id)
    held = bulk.run(connection, sql.advance_tasks, [_task_row(each) for each in ordered if not each.new_task])
    held |= bulk.run(connection, sql.insert_tasks, [_new_task_row(each) for each in ordered if each.new_task])
    live = [append for append in ordered if append.task_id in held]

    for registered in {each for append in live for each in append.keyed_by}:
        _refuse_if_superseded(connection, registered)
    declined = _store_operations(connection, live)
    if declined:
        column = tables.tasks.c.last_seq
        connection.execute(tables.tasks.update().where(tables.tasks.c.id.in_(declined)).values(last_seq=column - 1))

    rows = [encode(append.task_id, step) for append in live for step in append.steps]
    rows += [encode(each.task_id, each.start.step) for each in live if each.start and each.task_id not in declined]
    if rows:
        bulk.add(connection, tables.steps, rows)
    in_batches = [(append.batch, step) for append in live if append.batch for step in append.steps]
    named_batches.spend(connection, [(batch, step) for batch, step in in_batches if isinstance(step, ResponseReceived)])
    job_requests.follow(connection, ((append.task_id, step) for append in live for step in append.steps))
    if events := [event for append in live for event in append.events]:
        connection.execute(tables.events.insert(), events)
    for append in live:
        if append.mask_earlier:
            append.mask_earlier(connection)
        append.woken = _wake(connection, append) + _answer(connection, append.answer)
    if new_tasks := [each for append in live for each in append.new_tasks]:
        append_all(connection, new_tasks)
        queue.notify(connection)
    for append in live:  # after the new tasks, since the next one is told of an undo
        if append.let_next_in:
            append.woken = [*append.woken, *append.let_next_in(connection)]
    return [
        Appended.DECLINED if each.task_id in declined else Appended.STORED if each.task_id in held else Appended.FENCED
        for each in appends
    ]


def _refuse_if_superseded(connection: Connection, registered: Registered) -> None:
    """Old and new workers would give one operation two ids, and each would carry it out."""
    row = connection.execute(_ACCEPTED_AT, {"agent": registered.agent, "tool": registered.tool}).first()
    if row is None or row.accepted_at != registered.accepted_at:
        raise DefinitionError(
            f"A change to {registered.tool} of agent {registered.agent} was accepted after this process started. "
            "Its tasks are left to the others. Start it again with today's code."
        )


def _store_operations(connection: Connection, appends: list[Append]) -> set[str]:
    """Returns the tasks whose start was declined."""
    changes = [operation for append in appends for operation in append.operations]
    wanted = {operation.id: operation for operation in changes}
    if len(wanted) < len(changes):
        raise Stale
    starts = {append.task_id: append.start for append in appends if append.start}
    alike = lookalikes.among_starts(connection, [each.operation for each in starts.values() if each.unless_lookalike])
    for start in starts.values():
        if not (start.unless_lookalike and start.operation.id in alike):
            wanted.setdefault(start.operation.id, start.operation)
    if reliances := [each for append in appends for each in append.reliances]:
        rely_on(connection, reliances, wanted)
    stored = swap_operations(connection, wanted.values())
    if any(operation.id not in stored for operation in changes):
        raise Stale
    return {
        task_id
        for task_id, (_, operation, _) in starts.items()
        if operation.id not in stored or wanted[operation.id] is not operation
    }


def _wake(connection: Connection, append: Append) -> list[str]:
    """A plain success is left to the workers' sweep, so that the usual commit pays for no look-up."""
    news = [each for each in append.operations if each.status is FAILED or each.abandoned or append.events]
    woken = [task_id for operation in news for task_id in waiters.wake(connection, operation.id)]
    if append.release and append.release.operation_id:
        woken += waiters.wake_if_changed(
            connection, append.task_id, append.release.operation_id, append.release.operation_version
        )
    if append.also_watched:
        woken += waiters.wake_owner_if_changed(connection, append.task_id, append.also_watched)
    return woken


def _answer(connection: Connection, answer: ChildOutcome | None) -> list[str]:
    if answer:
        # A restored log may have lost the caller, or settled its operation.
        with suppress(DecisionRefused, NotFound):
            return deliveries.deliver(connection, answer.report, {"actor": answer.actor}, answer.now).woken
    return []


def _task_row(append: Append) -> Json:
    row: Json = {"id": append.task_id, "token": append.token, "last_seq": append.last_seq}
    row["after_seq"], row["tool_errors"] = append.after_seq, append.tool_errors
    return row | append.release._asdict() if append.release else row


def _new_task_row(append: Append) -> Json:
    """A task that its driver gives up in its first commit is stored as a later commit would leave it."""
    row = append.new_task | _task_row(append)
    return row | {"worker": None, "token": append.token + 1} if append.release and row.get("worker") else row


class _Statements(NamedTuple):
    insert_tasks: TextClause
    advance_tasks: TextClause


@cache
def _statements(dialect: str) -> _Statements:
    advance = f"""
        UPDATE workflow_tasks SET
            last_seq = r.last_seq, tool_errors = r.tool_errors, code = r.code, due_at = r.due_at,
            operation_id = r.operation_id, operation_version = r.operation_version, wake_at = r.wake_at,
            status = COALESCE(r.status, workflow_tasks.status),
            worker = CASE WHEN r.status IS NULL THEN workflow_tasks.worker END,
            token = CASE WHEN r.status IS NULL THEN r.token ELSE r.token + 1 END,
            finished_at = CASE WHEN r.status IS NULL THEN workflow_tasks.finished_at ELSE r.finished_at END
        FROM {bulk.rows(dialect, bulk.types_of(tables.tasks) | {"after_seq": "INTEGER"})}
        WHERE workflow_tasks.id = r.id AND workflow_tasks.token = r.token AND workflow_tasks.last_seq = r.after_seq
        RETURNING workflow_tasks.id
    """
    new = f"{bulk.insert(dialect, tables.tasks)} ON CONFLICT (id) DO NOTHING RETURNING id"
    return _Statements(text(new), text(advance))
