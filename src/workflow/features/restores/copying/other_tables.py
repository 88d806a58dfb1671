"""Copies the tables that hold neither tasks, operations nor events. Every table of the log is named here."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, Table

from workflow.common.clock import Moment
from workflow.common.errors import DecisionRefused
from workflow.common.text import Json, dumps
from workflow.database import bulk, liveness, tables
from workflow.features.restores.copying.comparison import Comparison
from workflow.features.restores.copying.rows import counterparts, key_of, pages_of
from workflow.features.restores.evidence import read_identity
from workflow.features.restores.findings import RECOVER
from workflow.store.registry import read_salts

# The row to store, given the damaged log's, and the restored log's if it has one. None leaves the table as it is.
Choice = Callable[[Json, Json | None], Json | None]


def _if_missing(theirs: Json, ours: Json | None) -> Json | None:
    return None if ours else theirs


def _always(theirs: Json, ours: Json | None) -> Json:
    return theirs


def _new_with(**values: object) -> Choice:
    return lambda theirs, ours: None if ours else theirs | values


def _greater(name: str) -> Choice:
    return lambda theirs, ours: theirs if ours is None or theirs[name] > ours[name] else None


def _paused_by_either(choice: Choice) -> Choice:
    def choose(theirs: Json, ours: Json | None) -> Json | None:
        return (choice(theirs, ours) or ours or theirs) | {
            "paused_at": theirs["paused_at"] or (ours or {}).get("paused_at")
        }

    return choose


def _later_key(theirs: Json, ours: Json | None) -> Json | None:
    """The change has no aliases for what the restored log has done since, so it must be accepted once more."""
    number = theirs["key_number"] or 0
    if ours and number <= (ours["key_number"] or 0):
        return None
    return theirs | {"next_number": number + 1} if number else theirs


def _later_key_with_new_operations(theirs: Json, ours: Json | None) -> Json | None:
    """Nor has a change that only the restored log knows any aliases for the operations that are copied."""
    if (later := _later_key(theirs, ours)) or ours is None:
        return later
    is_same = all(theirs[name] == ours[name] for name in ("signature", "source", "key_number"))
    return None if is_same else ours | {"next_number": (ours["key_number"] or 0) + 1}


class Rule(NamedTuple):
    """How a table is copied into a log that only decisions have changed since the restore, and into any other."""

    if_idle: Choice
    otherwise: Choice = _if_missing
    deletes: bool = False  # if idle, the rows that the damaged log no longer has


# A cap's totals are not copied. Its entries come as not yet counted, and each copied operation is listed as changed.
_UNCOUNTED_CAP, _UNCOUNTED_ENTRY = _new_with(counted_through=""), _new_with(leaves_at=None)

RULES: Mapping[Table, Rule] = {
    tables.definitions: Rule(_if_missing),
    tables.salts: Rule(_always),
    tables.keyed_tools: Rule(_always, _later_key, deletes=True),
    tables.key_changes: Rule(_always, deletes=True),
    tables.aliases: Rule(_always, deletes=True),
    tables.undo_tools: Rule(_always, deletes=True),
    tables.result_undos: Rule(_always),
    tables.tool_kinds: Rule(_always, deletes=True),
    tables.batches: Rule(_if_missing),
    tables.named_batches: Rule(_always),
    tables.batch_spending: Rule(_greater("responses"), _greater("responses")),
    tables.jobs: Rule(lambda theirs, _: theirs | {"worker": None}, _new_with(worker=None), deletes=True),
    tables.tool_limits: Rule(_always),
    tables.tool_waiters: Rule(_always, deletes=True),
    tables.caps: Rule(_UNCOUNTED_CAP, _UNCOUNTED_CAP),
    tables.cap_entries: Rule(_UNCOUNTED_ENTRY, _UNCOUNTED_ENTRY),
    tables.cap_changes: Rule(_if_missing),
}
COPIED_ELSEWHERE = (tables.tasks, tables.steps, tables.job_requests, tables.operations, tables.events, tables.workers)
NOT_COPIED = (tables.identity, tables.cap_totals, tables.tool_permits, tables.live_text)


def copy_other_tables(damaged: Connection, restored: Connection, found: Comparison, now: Moment) -> None:
    actions = {event.action for event in found.own_events}
    lost_actions = {theirs.action for theirs, ours in found.events if ours is None and theirs.task_id is None}
    is_idle = found.is_idle and "accept" not in actions
    own, later = read_salts(restored), read_salts(damaged)
    if found.has_worked and own["*"] != later["*"] and (len(own) > 1 or len(later) > 1):
        raise DecisionRefused(
            "The two logs name their operations by different secrets, and both have been worked on. Nothing was "
            "changed. List the damaged log's effects in a file for --from."
        )
    for table, rule in RULES.items():
        choice = rule.if_idle if is_idle else rule.otherwise
        if table is tables.named_batches and ("pause" in actions or ("pause" in lost_actions and not is_idle)):
            choice = _paused_by_either(choice)
        if table is tables.keyed_tools and found.advanced and not is_idle:
            choice = _later_key_with_new_operations
        _copy(damaged, restored, table, choice)
        if is_idle and rule.deletes:
            _delete_extra(damaged, restored, table)
    _copy_workers(damaged, restored, now)
    # The damaged log was itself unsure of an earlier restore, and its rows do not settle that.
    if (log := read_identity(damaged)).careful_since and (
        is_idle or (RECOVER in lost_actions and read_identity(restored).careful_since is None)
    ):
        restored.execute(
            tables.identity.update().values(careful_since=log.careful_since, careful_settle=log.careful_settle)
        )


def _copy(damaged: Connection, restored: Connection, table: Table, choice: Choice) -> None:
    for page in pages_of(damaged, table):
        pairs = zip(page, counterparts(restored, table, page), strict=True)
        bulk.put(restored, table, [row for theirs, ours in pairs if (row := choice(theirs, ours)) and row != ours])


def _delete_extra(damaged: Connection, restored: Connection, table: Table) -> None:
    for page in pages_of(restored, table):
        for ours, theirs in zip(page, counterparts(damaged, table, page), strict=True):
            if theirs is None:
                is_it = (column == value for column, value in zip(table.primary_key, key_of(table, ours), strict=True))
                restored.execute(table.delete().where(*is_it))


def _copy_workers(damaged: Connection, restored: Connection, now: Moment) -> None:
    """They come as gone, and hold no lease. When each went says how long its attempts may still land."""
    states = liveness.read_workers(damaged, now)

    def as_gone(theirs: Json, ours: Json | None) -> Json | None:
        if theirs["host"] is None or (ours and (ours["gone"] or ours["commits"] > theirs["commits"])):
            return None
        if state := states.get(theirs["id"]):
            theirs = theirs | {"gone": dumps(state.gone or now), "is_dead": int(state.is_dead)}
        # The number stays, since it is the evidence that commits were lost.
        return theirs | {"commits": ours["commits"] if ours else 0, "takes_work": None}

    _copy(damaged, restored, tables.workers, as_gone)
