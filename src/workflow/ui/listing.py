"""The filters of the list of tasks, and what it says of each beyond its row, for the page and the download."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from workflow.audit.causes import CauseQuery
from workflow.audit.task_list import AnyRow, read_listed
from workflow.audit.undone import read_undoings
from workflow.common.codes import Status
from workflow.store.effects_failed import read_effects_failed
from workflow.store.query import TaskQuery
from workflow.ui.days import given_period
from workflow.ui.visit import Visit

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


def listed(visit: Visit, ids: Sequence[str]) -> list[Listed]:
    """The newest first. The tasks must be among those that the viewer may see."""
    connection = visit.connection
    failed, undoings = read_effects_failed(connection, ids), read_undoings(connection, [*visit.seen(ids).values()])
    return [Listed(row, len(failed.get(row.id, ())), undoings[row.id].word) for row in read_listed(connection, ids)]
