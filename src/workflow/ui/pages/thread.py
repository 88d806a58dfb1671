"""A thread as a conversation, a page at a time from its end."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.responses import Response

from workflow.audit.conversation import select_messages
from workflow.audit.delays import Delay
from workflow.audit.needs import needs_of_task
from workflow.audit.undone import Undoing, read_undoings
from workflow.common.codes import Status
from workflow.common.errors import NotFound
from workflow.common.text import dumps
from workflow.features.threads.threads import ThreadKey
from workflow.loop.fold import MISFITS
from workflow.loop.state import Call
from workflow.loop.task import Task
from workflow.store.tasks import Log, TaskRow, descendants, read_own_logs, tasks_despite_damage
from workflow.ui import task_page
from workflow.ui.visit import Visit
from workflow.ui.withholding import withheld

MESSAGES_A_PAGE = 20
# Of one message. Its task's page has them all.
_CALLS_SHOWN = 8


class Message(NamedTuple):
    """One task of a thread. All of it is masked."""

    task: Task
    text: str
    calls: list[tuple[Call, task_page.Outcome]]
    withheld: set[int]
    delays: list[Delay]
    has_need: bool


def page(visit: Visit) -> Response:
    visit.require_all()
    thread = ThreadKey(visit.required("name"), visit.name("tenant"))
    key = next((key for key in ("at", "before", "after") if visit.name(key)), None)
    edge = visit.row(visit.required(key)) if key else None
    if edge and (edge.thread, edge.tenant) != thread:
        raise NotFound(f"Task {edge.id} is no message of the thread {thread.name}.")
    rows, has_more = _next_to(visit, thread, edge, MESSAGES_A_PAGE - (key == "at"), later=key == "after")
    rows = rows if key == "after" else [*rows[::-1], *([edge] if edge and key == "at" else [])]
    if not (rows or edge or has_more):
        raise NotFound(f"There is no thread {thread.name} for you to see. A thread's address needs its tenant too.")
    has_later = bool(edge and (key == "before" or _next_to(visit, thread, edge, 0, later=True)[1]))
    logs = read_own_logs(visit.connection, rows, masked=True)
    tasks, undoings = tasks_despite_damage(visit.connection, logs), read_undoings(visit.connection, rows)
    return visit.render(
        "thread",
        thread=thread,
        rows=rows,
        messages={
            task.id: _message(visit, log, task, undoings[task.id]) for log, task in zip(logs, tasks, strict=True)
        },
        undoings=undoings,
        blocked_below=_blocked_below(visit, rows),
        has_earlier=key == "after" or has_more,
        has_later=has_more if key == "after" else has_later,
    )


def _next_to(
    visit: Visit, thread: ThreadKey, edge: TaskRow | None, size: int, *, later: bool
) -> tuple[list[TaskRow], bool]:
    """The nearest messages that the viewer may see, and whether there are more."""
    at = edge.created_at if edge else None
    ids = select_messages(visit.connection, thread, visit.scope, visit.asked_for(size), at, later=later)
    seen = visit.first_seen(ids, str, size)
    return list(visit.seen(seen.items).values()), seen.has_more


def _message(visit: Visit, log: Log, task: Task, undoing: Undoing) -> Message | None:
    """None if its steps cannot be read. Its own page says why."""
    with suppress(*MISFITS):
        task_page.check_whole(log, task)
        state = task.state
        calls = list(state.calls.values())[-_CALLS_SHOWN:]
        outcomes = task_page.outcomes(visit, task, calls, undoing)
        return Message(
            task,
            _text_of(task.input),
            [(call, outcomes[call.call_id]) for call in calls],
            withheld(visit, log, state, [call.output.seq for call in calls if call.output and not call.has_succeeded]),
            task_page.delays(visit, log, task),
            has_need=bool(needs_of_task(visit.connection, log, 1)),
        )
    return None


def _text_of(given: Any) -> str:
    """The words of an input, which is text or the API's items. A part with none is named by its type."""
    if isinstance(given, list):
        return "\n".join(map(_text_of, given))
    if isinstance(given, dict):
        inner = given.get("content") or given.get("text")
        return _text_of(inner) if inner else f"[{given.get('filename') or given.get('type')}]"
    return given if isinstance(given, str) else dumps(given)


def _blocked_below(visit: Visit, rows: list[TaskRow]) -> dict[str, list[str]]:
    """By message, the tasks that it started which need a person."""
    message_of, found = {row.id: row.id for row in rows}, defaultdict[str, list[str]](list)
    for row in descendants(visit.connection, list(message_of)):
        message = message_of[row.id] = message_of[row.caller_id or ""]
        if row.status == Status.BLOCKED and len(found[message]) < _CALLS_SHOWN:
            found[message].append(row.id)
    return {message: list(visit.seen(ids)) for message, ids in found.items()}
