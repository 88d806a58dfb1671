"""The filters of the list of tasks, and what it says of each beyond its row, for the page and the download."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from workflow.audit.causes import CauseQuery, is_found_besides
from workflow.audit.task_list import AnyRow, read_listed
from workflow.audit.undone import read_undoings
from workflow.common.codes import Status
from workflow.log.codec import Kind
from workflow.store.effects_failed import read_effects_failed
from workflow.store.query import TaskQuery
from workflow.ui.days import given_period
from workflow.ui.visit import Visit
from workflow.ui.withholding import withheld

HAVING = {
    "unknown": "an unknown outcome",
    "effects_failed": "work left undone",
    "tool_errors": "tool errors",
    "undone": "undone effects",
}


class Listed(NamedTuple):
    row: AnyRow  # see `read_listed`
    effects_failed: int
    undone: str | None  # how far its undoing has come, if any was begun
    is_withheld: bool  # its last step quotes a task that the viewer may not see


def figures_filter(visit: Visit) -> tuple[dict[str, str | None], TaskQuery]:
    """The filters that every figure follows. A pruned task still counts in those."""
    chosen, query = visit.filters("agent", "tenant", "batch")
    return chosen, replace(query, with_pruned=True)


def list_filter(visit: Visit) -> tuple[Mapping[str, str | None], CauseQuery]:
    """The list's parameters, and the tasks in scope that match them."""
    visit.choice("status", [status.value for status in Status])
    chosen, query = visit.filters("status", "agent", "tenant", "batch", "thread")
    chosen |= {key: visit.name(key) for key in ("q", "code", "reason", "tool", "since", "until", "down")}
    chosen |= {"having": visit.choice("having", HAVING), "rows": visit.choice("rows", ["1"])}
    having, tool, rows_only = chosen["having"], chosen["tool"], bool(chosen["rows"])
    given = {each.name: getattr(query, each.name) for each in fields(query)}
    given |= {"text": (chosen["q"] or "").strip(), "code": chosen["reason"], "with_pruned": rows_only}
    given |= {"tool_code" if tool else "any_code": chosen["code"], "having": None if having == "undone" else having}
    return chosen, CauseQuery(
        **given,
        rows_only=rows_only,
        undone=having == "undone",
        paused_for=chosen["down"],
        tool=tool,
        period=given_period(visit),
    )


def shown_matches(visit: Visit, query: TaskQuery, ids: Iterable[str]) -> list[str]:
    """Those of the query's tasks that the viewer may see, unless its text is only where a page withholds it.

    Otherwise one search after another could spell that out.
    """
    seen = visit.seen(ids)
    if not (query.text and visit.may_hide_tasks):
        return list(seen)
    visit.load(seen.values())
    found = []
    for id in seen:
        log, task = visit.log(id)
        seqs = withheld(visit, log, task.state, (step.seq for step in log.step_rows))
        if not seqs or is_found_besides(visit.connection, query.text, id, seqs):
            found.append(id)
    return found


def listed(visit: Visit, ids: Sequence[str]) -> list[Listed]:
    """The newest first. The tasks must be among those that the viewer may see."""
    connection = visit.connection
    failed, undoings = read_effects_failed(connection, ids), read_undoings(connection, [*visit.seen(ids).values()])
    rows = read_listed(connection, ids)
    # What an agent says at its end is its own. Most tasks end so, which spares reading their logs.
    doubtful = [row for row in rows if row.role or row.kind not in (Kind.COMPLETED, Kind.FAILED)]
    if visit.is_scoped:
        visit.load(visit.seen(row.id for row in doubtful).values())
    hidden = {row.id for row in doubtful if is_withheld(visit, row.id, row.last_seq)}
    return [Listed(row, len(failed.get(row.id, ())), undoings[row.id].word, row.id in hidden) for row in rows]


def is_withheld(visit: Visit, id: str, seq: int) -> bool:
    """Whether this step, of a task that the viewer may see, quotes one that they may not."""
    if not visit.may_hide_tasks:
        return False
    log, task = visit.log(id)
    return bool(withheld(visit, log, task.state, [seq]))
