"""How the restored log differs from the damaged one, task by task and event by event. It changes nothing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection

from workflow.common.codes import Decision, Role
from workflow.common.text import Json
from workflow.database.snapshots import streamed
from workflow.database.tables import events, job_requests, steps, tasks
from workflow.features.restores.copying.rows import Key, counterparts, differs, pages_of, rows_with
from workflow.features.restores.evidence import read_identity
from workflow.log.codec import Kind

# All that a log can gain with no worker.
_WITHOUT_A_WORKER = (Kind.SUBMITTED, Kind.CONTINUED, Kind.WAITING, Kind.CALL_EDITED, Kind.DECISION)
_BEFORE_ITS_FIRST_REQUEST = (Kind.SUBMITTED, Kind.CONTINUED, Kind.WAITING)
_STARTS = (Kind.TOOL_STARTED, Kind.REQUEST)
_OF_AN_EVENT = ("at", "actor", "action", "task_id", "operation_id", "attempt")
_WORDS = ("message", "masked", "content", "first_shown")


class WholeTask(NamedTuple):
    row: Json
    steps: list[Json]
    requests: list[Json]  # on their way through the provider's Batch API


class Event(NamedTuple):
    id: int
    action: str
    task_id: str | None
    operation_id: str | None
    words: int  # a hash, which tells whether it has been erased or masked again


class Gain(NamedTuple):
    """The steps that only the restored log has of a task."""

    shared: int  # how many steps the two logs have in common
    has_forked: bool  # the damaged log has others after those
    decisions: list[Json] | None  # its cancellations and denials, if it gained no more than those bring


@dataclass(slots=True)
class Comparison:
    """Each task of the damaged log is taken, is kept as the restored log has it, or is the same in both."""

    taken: list[str] = field(default_factory=list)
    advanced: set[str] = field(default_factory=set)  # those of the taken that have steps which the restored log lacks
    kept: dict[str, Gain] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)  # notices of cancellations that are to be made again
    decisions: list[Json] = field(default_factory=list)  # to be made again
    # Of the restored log alone:
    started: set[str] = field(default_factory=set)  # the operations that it has attempted
    named: set[str] = field(default_factory=set)  # the operations whose results its kept tasks may hold
    built_on: set[str] = field(default_factory=set)  # the tasks that those follow up
    erased: set[str] = field(default_factory=set)
    own_events: list[Event] = field(default_factory=list)
    has_worked: bool = False
    is_idle: bool = False  # it is still rewound, and nothing but decisions has changed it
    # The damaged log's events, each with its counterpart in the restored one.
    events: list[tuple[Event, Event | None]] = field(default_factory=list)

    def has_forked(self, task_id: str) -> bool:
        return task_id in self.kept and self.kept[task_id].has_forked


def compare(damaged: Connection, restored: Connection) -> Comparison:
    found, notices, only_rows = Comparison(), dict[str, str](), list[str]()
    for page in pages_of(damaged, tasks):
        pairs = list(zip(page, counterparts(restored, tasks, page), strict=True))
        new = [theirs["id"] for theirs, ours in pairs if ours is None]
        found.taken += new
        found.advanced.update(new)
        known = [(theirs, ours) for theirs, ours in pairs if ours]
        later = read_whole(damaged, [theirs for theirs, _ in known])
        for theirs, ours in zip(later, read_whole(restored, [ours for _, ours in known]), strict=True):
            if _compare_task(found, theirs, ours):
                only_rows.append(ours.row["id"])
    for page in pages_of(restored, tasks):
        own = [ours for ours, theirs in zip(page, counterparts(damaged, tasks, page), strict=True) if theirs is None]
        for ours in read_whole(restored, own):
            _keep(found, ours, 0, has_forked=False)
            if ours.row["role"] == Role.NOTICE:
                notices[ours.row["id"]] = ours.row["caller_id"]
    _compare_events(found, damaged, restored)
    if not found.has_worked and any(gain.has_forked and gain.decisions is not None for gain in found.kept.values()):
        _take_back_decisions(found, notices)
    found.is_idle = not found.has_worked and read_identity(restored).evidence is not None
    found.taken += only_rows if found.is_idle else ()
    return found


def read_whole(connection: Connection, rows: Sequence[Json]) -> list[WholeTask]:
    whole = {row["id"]: WholeTask(row, [], []) for row in rows}
    for step in rows_with(connection, steps.c.task_id, list(whole)) if rows else ():
        whole[step["task_id"]].steps.append(step)
    for request in rows_with(connection, job_requests.c.task_id, list(whole)) if rows else ():
        whole[request["task_id"]].requests.append(request)
    return list(whole.values())


def count_shared(theirs: WholeTask, ours: WholeTask) -> int:
    """How many steps the two have in common. A pruned task has only its row left to tell by."""
    if theirs.row["prune_id"] is not None:
        before = ours.steps[: theirs.row["last_seq"]] if theirs.row["created_at"] == ours.row["created_at"] else []
        return sum(step["at"] <= theirs.row["finished_at"] for step in before)
    for shared, (later, own) in enumerate(zip(theirs.steps, ours.steps, strict=False)):
        if any(later[name] != own[name] for name in ("kind", "at", "actor")):
            return shared
    return min(len(theirs.steps), len(ours.steps))


def _compare_task(found: Comparison, theirs: WholeTask, ours: WholeTask) -> bool:
    """Returns whether they differ only in how they wait, which no step records."""
    id, shared = ours.row["id"], count_shared(theirs, ours)
    if ours.row["prune_id"] is not None:
        has_forked = any(theirs.row[name] != ours.row[name] for name in ("last_seq", "finished_at"))
        if has_forked or theirs.row["prune_id"] is None:
            _keep(found, ours, 0, has_forked=has_forked)
        return False
    has_more = theirs.row["last_seq"] > shared
    # As when a batch is submitted again: the restored log has the same task, and has yet to begin it.
    is_resubmitted = has_more and all(step["kind"] in _BEFORE_ITS_FIRST_REQUEST for step in ours.steps)
    is_resubmitted &= theirs.row["fingerprint"] in (ours.row["fingerprint"], "erased")
    is_erased_here = ours.row["erased_at"] not in (None, theirs.row["erased_at"])
    if is_erased_here or (len(ours.steps) > shared and not is_resubmitted):
        _keep(found, ours, shared, has_forked=has_more, is_same=theirs.row["fingerprint"] == ours.row["fingerprint"])
    elif theirs.steps != ours.steps:
        found.taken.append(id)
        found.advanced.update([id] * has_more)
    else:
        return differs(theirs.row, ours.row, "token") or theirs.requests != ours.requests
    return False


def _keep(found: Comparison, ours: WholeTask, shared: int, *, has_forked: bool, is_same: bool = False) -> None:
    row, gained = ours.row, ours.steps[shared:]
    builds_on_another = not shared and (row["parent_id"] is not None or row["role"] == Role.UNDO)
    found.has_worked |= bool(gained) and (builds_on_another or any(s["kind"] not in _WITHOUT_A_WORKER for s in gained))
    found.started.update(step["operation_id"] for step in gained if step["kind"] in _STARTS)
    found.named.update(step["operation_id"] for step in ours.steps if step["operation_id"])
    found.built_on.update(filter(None, [row["parent_id"]]))
    if row["erased_at"] is not None:
        found.erased.add(row["id"])
    decisions = [step for step in gained if step["kind"] == Kind.DECISION]
    can_be_made_again = (shared or is_same) and row["erased_at"] is None
    can_be_made_again = can_be_made_again and all(s["name"] in (Decision.CANCEL, Decision.DENY) for s in decisions)
    found.kept[row["id"]] = Gain(shared, has_forked, decisions if can_be_made_again else None)


def _take_back_decisions(found: Comparison, notices: dict[str, str]) -> None:
    """Take every task that has only been cancelled or denied, and so what followed from that in its relatives."""
    again = {id: gain for id, gain in found.kept.items() if gain.decisions is not None}
    found.dropped = [id for id, caller in notices.items() if caller in again]
    found.taken += again
    found.advanced.update(id for id, gain in again.items() if gain.has_forked)
    found.decisions = sorted((step for gain in again.values() for step in gain.decisions or ()), key=_in_order)
    for id in (*again, *found.dropped):
        del found.kept[id]


def _in_order(step: Json) -> tuple[float, str, int]:
    return step["at"], step["task_id"], step["seq"]


def _compare_events(found: Comparison, damaged: Connection, restored: Connection) -> None:
    """An event's id says nothing, since both logs have gone on counting from the backup."""
    own: dict[Key, list[Event]] = defaultdict(list)
    for key, event in _read_events(restored):
        own[key].append(event)
    found.events = [(event, own[key].pop(0) if own.get(key) else None) for key, event in _read_events(damaged)]
    found.own_events = [event for alike in own.values() for event in alike]


def _read_events(connection: Connection) -> Iterable[tuple[Key, Event]]:
    query = events.select().with_only_columns(*(events.c[name] for name in ("id", *_OF_AN_EVENT, *_WORDS)))
    for id, at, actor, action, task_id, operation_id, attempt, *words in streamed(connection, query.order_by("id")):
        event = Event(id, action, task_id, operation_id, hash(tuple(words)))
        yield (at, actor, action, task_id, operation_id, attempt), event
