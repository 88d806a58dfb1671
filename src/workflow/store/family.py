"""Stores and finds the tasks that other tasks start. `loop/family.py` says what they are."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from workflow.common.clock import Moment
from workflow.common.codes import Role, Status
from workflow.common.paging import in_pages
from workflow.common.text import Json
from workflow.database.tables import tasks
from workflow.features.masking.masker import Masker
from workflow.features.threads import follow_ups
from workflow.features.undo.storage import is_shared
from workflow.ledger.deliveries import Report
from workflow.ledger.operation import FAILED, NO_TASK, SUCCEEDED, Operation
from workflow.ledger.storage import read_operation
from workflow.log.steps import Submitted, changed
from workflow.loop import family
from workflow.loop.fold import fold
from workflow.loop.state import Call, State
from workflow.store.appends import Append, ChildOutcome, Release
from workflow.store.first_calls import read_first_call
from workflow.store.tasks import PAGE, Log, TaskRow, read_logs, read_rows


def queued(task_id: str, first: Submitted, masker: Masker, actor: str, now: float, row: Json | None = None) -> Append:
    """`masker` is the caller's, which knows the values that it passes on."""
    step = changed(first, seq=1, at=now, actor=actor)
    new: Json = {"id": task_id, "agent": step.agent, "tenant": step.tenant, "fingerprint": task_id} | (row or {})
    new |= {"caller_id": step.caller, "role": step.role, "created_at": now}
    steps = [masker.mask(step) if masker else step]
    return Append(task_id, 0, 0, steps, release=Release(Status.QUEUED, due_at=now), new_task=new)


def notice(state: State, agent: str, tool: str, masker: Masker, actor: str, now: float) -> Append:
    """Of the step that blocked or ended the task."""
    task_id = family.id_of(Role.NOTICE, state.task_id, state.halt.seq if state.halt else state.seq)
    return queued(task_id, family.without_model(state, Role.NOTICE, agent, tool), masker, actor, now)


def undo(state: State, number: int, masker: Masker, actor: str, now: float) -> Append:
    """`number` counts the undos that were asked for before."""
    task_id = family.id_of(Role.UNDO, state.task_id, number)
    return queued(task_id, family.without_model(state, Role.UNDO, state.agent), masker, actor, now)


def answer(state: State, masker: Masker, actor: str, now: Moment) -> ChildOutcome | None:
    """What a task that has ended owes the one that started it."""
    if not (state.submitted and state.submitted.answers):
        return None
    succeeded, outcome = family.outcome_of(state)
    return ChildOutcome(Report(state.submitted.answers, succeeded, outcome, 1, masker.result("", outcome)), actor, now)


def child_of(connection: Connection, operation_id: str) -> str | None:
    """The task that carries the operation out, if one does."""
    ids = [family.id_of(role, operation_id) for role in (Role.CHILD, Role.UNDO)]
    return next(iter(read_rows(connection, ids)), None)


def standing(connection: Connection, owner: str, calls: Sequence[Call], now: Moment) -> list[Call]:
    """Those of a task's calls whose effects may stand. The unsettled come last, since each holds up what follows it."""
    settled, unsettled, seen = list[Call](), list[Call](), set[str]()

    def is_its_to_undo(operation: Operation, call: Call) -> bool:
        if operation.belongs_to(owner, call.call_id):
            return True
        # Of the tasks that share an operation, the last to give it up undoes it.
        is_anothers = call.is_replayed and operation.task_id not in (owner, NO_TASK)
        return is_anothers and operation.id not in seen and not is_shared(connection, operation)

    for call in calls:
        operation = read_operation(connection, call.operation_id or "", now)
        if call.is_child:  # whatever became of it, it may have done something
            settled.append(call)
        elif operation and operation.status is not FAILED and is_its_to_undo(operation, call):
            seen.add(operation.id)
            undo = read_operation(connection, operation.undo_id, now) if operation.undo_id else None
            if not (undo and undo.status is SUCCEEDED):
                (unsettled if operation.unsettled else settled).append(call)
    return settled + unsettled


def maker_of(connection: Connection, operation_id: str, now: Moment) -> tuple[str, str | None]:
    """The task that carried the operation out, and its call's arguments unless they were erased."""
    if (operation := read_operation(connection, operation_id, now)) is None:
        raise LookupError(f"There is no operation {operation_id}")
    return operation.task_id, read_first_call(connection, operation).arguments


def started_by(connection: Connection, task_id: str, *, unfinished: bool = False, lock: bool = False) -> list[TaskRow]:
    """The oldest first."""
    query = select(tasks).where(tasks.c.caller_id == task_id).order_by(tasks.c.id)
    if unfinished:
        query = query.where(tasks.c.finished_at.is_(None) | tasks.c.due_at.is_not(None))
    rows = [TaskRow(*row) for row in connection.execute(query.with_for_update() if lock else query).all()]
    return sorted(rows, key=lambda row: row.created_at)


def news_of_undos(connection: Connection, parent: Log) -> str | None:
    """For a follow-up: what has been undone of its parent and the tasks before that, and the model has not heard."""
    line, notes = [*parent.ancestors, (parent.row.id, parent.steps)], []
    undos = [row for row in _called_by(connection, parent.task_ids) if row.role == Role.UNDO]
    for place, (task_id, stored) in enumerate(line):
        if own := [row for row in undos if row.caller_id == task_id]:
            told = " ".join(follow_ups.undo_note_in(later) for _, later in line[place + 1 :])
            found = follow_ups.notes_of_undos(
                fold(task_id, stored), [log.state() for log in read_logs(connection, own)]
            )
            notes += [note for note in found if note not in told]
    return " ".join(notes) or None


def descendants(connection: Connection, ids: Sequence[str]) -> list[TaskRow]:
    """Every task that these started, at any depth. Each comes after its caller."""
    found: list[TaskRow] = []
    while ids:
        rows = _called_by(connection, ids)
        found, ids = found + rows, [row.id for row in rows]
    return found


def _called_by(connection: Connection, ids: Sequence[str]) -> list[TaskRow]:
    level = select(tasks).order_by(tasks.c.created_at, tasks.c.id)
    pages = (level.where(tasks.c.caller_id.in_(page)) for page in in_pages(ids, PAGE))
    return [TaskRow(*row) for page in pages for row in connection.execute(page).all()]
