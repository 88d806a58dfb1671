"""Arranges a task's timeline for its page: by call, by report and by time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from workflow.audit.timeline import Entry, Timeline
from workflow.common.text import Json, dumps, loads
from workflow.log.codec import Kind
from workflow.loop.state import Call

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
