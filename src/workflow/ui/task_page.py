"""Arranges a task's timeline for its page: by call, by report and by time. A thread's page shows calls too."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from workflow.audit.conversation import read_status_and_task
from workflow.audit.delays import Delay, delays_of
from workflow.audit.timeline import Entry, Timeline, check_readable
from workflow.audit.undone import Undoing
from workflow.common.codes import FINISHED
from workflow.common.text import Json, dumps, loads
from workflow.features.children.rules import task_id_for
from workflow.ledger.operation import PENDING
from workflow.ledger.storage import read_operation
from workflow.log.codec import Kind, row_of
from workflow.loop.state import Call, Phase
from workflow.loop.task import Task
from workflow.store.tasks import Log
from workflow.ui.visit import Visit

CALLS_A_PAGE = 25
STEPS_A_PAGE = 200
STARTED_SHOWN = 100
# Of one call's attempts and decisions. The timeline has them all.
_STEPS_A_CALL = 12
_SHOWN_APART = (Kind.FUNCTION_CALL, Kind.MCP_APPROVAL_REQUEST, Kind.TOOL_PLANNED, Kind.FUNCTION_CALL_OUTPUT)


class CallSummary(NamedTuple):
    """A call, with its operation and what was done about it."""

    call: Call
    operation: Json | None
    entries: list[Entry]  # its latest attempts and decisions
    earlier: int  # how many more are left to the timeline


class CallReport(NamedTuple):
    """What an answer said of a call."""

    call_id: str | None
    call: Call | None  # None if the answer named a call that does not exist
    finding: str  # "delivered", or how the answer misreported the call
    seq: int
    text: str | None  # what the answer said of the call


class Outcome(NamedTuple):
    """How a call stands now, which may be more than its task was told."""

    tone: str
    label: str
    undoing: Undoing
    child: str | None  # the task that carries it out
    until: float | None  # the end of its sleep, or of its wait for a delivery


def check_whole(log: Log, task: Task) -> None:
    """Raises LookupError if a step is unreadable or missing, since the others would then mislead."""
    check_readable(log.row, task.state)
    if log.row.prune_id is None and len(log.steps) < log.row.last_seq:
        raise LookupError(f"Task {task.id} lacks a step")


def delays(visit: Visit, log: Log, task: Task) -> list[Delay]:
    """Why the task is not moving, as far as the viewer may know."""
    is_rewound = task.status not in FINISHED and visit.continuity.rewound is not None
    return delays_of(visit.connection, log, task.state, visit.now, is_rewound, is_scoped=visit.is_scoped)


def outcomes(visit: Visit, task: Task, some: Sequence[Call], undoing: Undoing) -> dict[str, Outcome]:
    """By the call's id."""
    begun = {call.operation_id for call in some if call.operation_id and call.attempt and not call.output}
    standings, found = read_status_and_task(visit.connection, begun), {}
    for call in some:
        status, _ = standings.get(call.operation_id or "", (None, None))
        until = call.not_before if call.phase is Phase.SLEEPING and task.status not in FINISHED else None
        if status == PENDING and not call.is_child:
            operation = read_operation(visit.connection, call.operation_id or "", visit.now)
            until = operation.awaiting.until if operation else None
        child = task_id_for(call) if call.is_child and (call.attempt or call.is_replayed) else None
        found[call.call_id] = Outcome(*_badge(task, call, status), undoing.of(call.operation_id), child, until)
    visit.seen(each.child for each in found.values())  # at once, for the template
    return found


def _badge(task: Task, call: Call, status: str | None) -> tuple[str, str]:
    """`status` is that of its operation, if the call has attempted that and has no output."""
    if call.output:
        row = row_of(call.output)
        return row.status or "", row.code or row.status or ""
    if task.blocked and task.blocked.call_id == call.call_id:
        return task.blocked.reason, "unknown" if call.in_doubt else "needs a person"
    if status == PENDING:
        return "waiting", "waits for its task" if call.is_child else "waits for a webhook"
    if status:
        return status, status
    if task.status in FINISHED:
        return "open", "no result" if call.attempt else "not run"
    if call.phase is Phase.SLEEPING:
        return "waiting", "sleeping"
    return (
        ("started", "started") if call.is_running else ("open", "to be tried again" if call.attempt else "not yet run")
    )


def calls(timeline: Timeline) -> list[CallSummary]:
    operations = {row["operation_id"]: row for row in timeline.operations}
    by_call = defaultdict(list)
    for entry in timeline.entries:
        if entry.step.kind not in _SHOWN_APART:
            by_call[entry.step.call_id].append(entry)
    told = ((call, _without_ended_starts(by_call[id])) for id, call in timeline.task.state.calls.items())
    return [
        CallSummary(call, operations.get(call.operation_id), entries[-_STEPS_A_CALL:], len(entries[:-_STEPS_A_CALL]))
        for call, entries in told
    ]


def _without_ended_starts(entries: list[Entry]) -> list[Entry]:
    ended = {entry.step.attempt for entry in entries if entry.step.kind == Kind.TOOL_FINISHED}
    return [entry for entry in entries if entry.step.kind != Kind.TOOL_STARTED or entry.step.attempt not in ended]


def reports(timeline: Timeline) -> list[CallReport]:
    """What the model misreported, then what the delivered answer says."""
    known, found = timeline.task.state.calls, []
    for step in (entry.step for entry in timeline.entries if entry.step.kind == Kind.MISREPORT):
        said = None
        with suppress(ValueError):  # masking can leave text that is not JSON
            answer = loads((step.value() or {}).get("answer", "null"))
            said = next((dumps(each) for each in _reports_in(answer) if each["call_id"] == step.call_id), None)
        found.append(CallReport(step.call_id, known.get(step.call_id or ""), step.status or "", step.seq, said))
    for each in _reports_in(timeline.task.answer):
        if call := known.get(each["call_id"]):
            found.append(CallReport(call.call_id, call, "delivered", timeline.task.state.seq, dumps(each)))
    return found


def _reports_in(answer: Any) -> Iterator[Json]:
    pending = [answer]
    while pending:
        value = pending.pop()
        if isinstance(value, dict) and isinstance(value.get("call_id"), str) and {"status", "error"} <= value.keys():
            yield value
        elif isinstance(value, dict | list):
            pending.extend(reversed(value.values() if isinstance(value, dict) else value))


def page_of_steps(timeline: Timeline) -> dict[int, int]:
    """The page of the timeline that holds each step."""
    placed = enumerate(timeline.moments())
    return {each.step.seq: place // STEPS_A_PAGE + 1 for place, each in placed if isinstance(each, Entry)}
