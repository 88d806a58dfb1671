"""Stores operators' decisions on tasks. Each is judged under the row's lock, so of two at once, one is refused."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection, select

from workflow.common.clock import Moment
from workflow.common.codes import FINISHED, Decision, Role, Status, WaitReason
from workflow.common.errors import DecisionRefused, NotFound
from workflow.common.text import Json
from workflow.database import queue
from workflow.database.tables import events, tasks
from workflow.features.batch_api import job_requests
from workflow.features.masking.remasking import masker_of
from workflow.features.threads import threads
from workflow.ledger.operation import Abandon, Operation, must, transition
from workflow.ledger.storage import lock_operation
from workflow.log.steps import changed
from workflow.loop.call_rules.approvals import Amendment, steps_of
from workflow.loop.decisions import judge, operations_of
from workflow.loop.fold import apply
from workflow.loop.state import State
from workflow.store import family
from workflow.store.appends import Append, Release, append_all
from workflow.store.claims import Claim, claim_named
from workflow.store.tasks import Log, TaskRow, lock_row, read_logs

UNDO = "undo"


@dataclass(frozen=True, slots=True)
class Author:
    by: str
    reason: str | None
    now: Moment
    origin: str | None = None  # the login, host and database role, whoever `by` says that it is

    def event(self, action: str) -> Json:
        return {"at": self.now.at, "actor": self.by, "action": action, "message": self.reason, "origin": self.origin}


def decide_on_task(
    connection: Connection,
    task_id: str,
    decision: Decision,
    call_id: str | None,
    author: Author,
    *,
    at_seq: int | None = None,
    without: Sequence[str] = (),
    amendment: Amendment = Amendment(),  # noqa: B008
    undo: bool = False,
) -> None:
    """With `at_seq`, it is refused if the task has taken a step since that one."""
    row = lock_row(connection, task_id)
    if row is None:
        raise NotFound(f"There is no task {task_id}. See: workflow list")
    if at_seq not in (None, row.last_seq):
        raise DecisionRefused(f"Task {task_id} has moved on. See: workflow show {task_id}")
    log = read_logs(connection, [row])[0]
    state = log.state()
    step = judge(state, Status(row.status), decision, call_id, without)
    step = changed(step, message=author.reason, origin=author.origin)
    written = [
        changed(each, seq=seq, at=author.now.at, actor=author.by)
        for seq, each in enumerate(steps_of(state, step, amendment, author.now.at), row.last_seq + 1)
    ]
    if masker := masker_of(log):
        written = [masker.mask(each) for each in written]
    if decision is Decision.RETRY and row.status == Status.FAILED and state.role not in (Role.UNDO, Role.NOTICE):
        _check_not_undone(connection, task_id)
    if decision is Decision.RETRY and row.status == Status.FAILED and state.open_calls:
        _check_not_followed_up(connection, task_id)
    thread = None if row.thread is None else threads.ThreadKey(row.thread, row.tenant)
    if thread and row.status == Status.FAILED:
        threads.check_retry(connection, thread, row)
    children: list[TaskRow] = []
    release, changes = Release(Status.QUEUED, due_at=row.created_at), []
    if decision is Decision.CANCEL:
        # A background response goes on being paid for, so the task stays due until a worker has cancelled that too.
        is_due = state.background_response is not None
        if state.request and state.request.job_bytes:  # or has recorded what a job's answer cost
            is_due = job_requests.withdraw(connection, job_requests.id_of(row.id, state.request))
        release = Release(Status.CANCELLED, due_at=row.created_at if is_due else None, finished_at=author.now.at)
        # Their rows are locked before any operation, as a child that is ending locks its own.
        children = family.started_by(connection, row.id, unfinished=True, lock=True) if state.children else []
        changes = _abandoned(connection, state, author.now)
    append = Append(row.id, row.token, row.last_seq, written, row.tool_errors, changes, release=release)
    if decision is Decision.CANCEL:
        apply(state, written[-1])
        if thread and row.code != WaitReason.THREAD and not undo:
            append.let_next_in = partial(threads.let_next_in, thread=thread, actor=author.by, now=author.now)
        append.answer = family.answer(state, masker, author.by, author.now)
        if state.submitted and (tool := state.submitted.on_finished):
            append.new_tasks = [family.notice(state, state.agent, tool, masker, author.by, author.now.at)]
    append_all(connection, [append])
    for child in children:
        if child.role != Role.NOTICE and child.status not in FINISHED:
            decide_on_task(connection, child.id, Decision.CANCEL, None, author)
    if undo:
        undo_task(connection, task_id, author)
        if thread and row.code != WaitReason.THREAD:  # only now, so that the next task is told of the undo
            threads.let_next_in(connection, thread, author.by, author.now)
    queue.notify(connection)


def check_undo(state: State, status: Status) -> None:
    task = f"Task {state.task_id}"
    if state.role in (Role.UNDO, Role.NOTICE):
        raise DecisionRefused(f"{task} is the {state.role} of another, and cannot be undone itself.")
    if status not in FINISHED:
        raise DecisionRefused(f"{task} is {status}. To stop it too, run: workflow cancel {state.task_id} --undo")
    if not state.submission:
        raise DecisionRefused(f"{task} was erased, so the arguments that its undos need are gone.")


def undo_task(connection: Connection, task_id: str, author: Author) -> str:
    """Returns the id of the task that undoes it. While one is unfinished, no other is made."""
    if (row := lock_row(connection, task_id)) is None:
        raise NotFound(f"There is no task {task_id}. See: workflow list")
    log = read_logs(connection, [row])[0]
    state, masker, earlier = log.state(), masker_of(log), _undos(connection, row)
    check_undo(state, Status(row.status))
    if unfinished := [each.id for each in earlier if each.status not in FINISHED]:
        return unfinished[0]
    new = family.undo(state, len(earlier), masker, author.by, author.now.at)
    append_all(connection, [new])
    reason = author.reason and masker.text(author.reason)
    connection.execute(events.insert().values(author.event(UNDO) | {"task_id": task_id, "message": reason}))
    queue.notify(connection)
    return new.task_id


def _check_not_undone(connection: Connection, task_id: str) -> None:
    """A child that failed may have undone itself, but its parent was never told that it had succeeded."""
    below = family.descendants(connection, [task_id])
    believed = {task_id, *(each.id for each in below if each.role == Role.CHILD and each.status == Status.COMPLETED)}
    if undone := next((each.caller_id for each in below if each.role == Role.UNDO and each.caller_id in believed), ""):
        what = f"Task {task_id}" if undone == task_id else f"The child {undone} of task {task_id}"
        raise DecisionRefused(f"{what} has been undone, and its model does not know that. Submit a new task.")


def _check_not_followed_up(connection: Connection, task_id: str) -> None:
    if follow_up := connection.scalar(select(tasks.c.id).where(tasks.c.parent_id == task_id).limit(1)):
        raise DecisionRefused(
            f"Task {task_id} was followed up by task {follow_up}, which was told that its last calls never ran and "
            f"may have made them itself. Go on from there: workflow show {follow_up}"
        )


def _undos(connection: Connection, row: TaskRow) -> list[TaskRow]:
    return [each for each in family.started_by(connection, row.id) if each.role == Role.UNDO]


def retry_lifted(connection: Connection, row: TaskRow, author: Author) -> None:
    """A worker's own retry of a task that it found no longer blocked, as the row stood."""
    decide_on_task(connection, row.id, Decision.RETRY, None, author, at_seq=row.last_seq)


def retry_and_claim(connection: Connection, row: TaskRow, author: Author) -> Log | None:
    retry_lifted(connection, row, author)
    return claim_named(connection, [Claim(row.id, author.by, author.now.at)])[0]


def _abandoned(connection: Connection, state: State, now: Moment) -> list[Operation]:
    found = [lock_operation(connection, operation_id, now) for operation_id in operations_of(state)]
    own = [each for each in found if each and each.unsettled and each.task_id == state.task_id]
    return [must(transition(operation, Abandon(), now)) for operation in own]
