"""The log at a glance: what needs a person, the counts, the chart and the list of tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from starlette.responses import Response

from workflow.audit.needs import count_needs, select_needs
from workflow.audit.overview import read_finishing_span, read_throughput
from workflow.audit.stats import read_stats
from workflow.audit.task_list import AnyRow, count_tasks, read_listed, select_ids
from workflow.common.codes import Status
from workflow.database.liveness import live_workers
from workflow.loop.task import FailedEffect
from workflow.store.effects_failed import read_effects_failed
from workflow.store.query import Having, TaskQuery
from workflow.ui import chart
from workflow.ui.choices import Case, cases_of
from workflow.ui.visit import Visit

TASKS_A_PAGE = 50
# Of each kind. More would push everything else off the screen, and the inbox has them all.
_NEEDS_SHOWN = 3
_HAVING = {"unknown": "an unknown outcome", "effects_failed": "work left undone", "tool_errors": "tool errors"}


class TaskPage(NamedTuple):
    rows: Sequence[AnyRow]
    total: int | None  # None for a search that fills more than a page
    has_newer: bool
    has_older: bool
    effects_failed: Mapping[str, Sequence[FailedEffect]]  # by task


def page(visit: Visit) -> Response:
    visit.require_all()
    connection, scope, now = visit.connection, visit.scope, visit.now
    visit.choice("status", [status.value for status in Status])
    chosen, query = visit.filters("status", "agent", "tenant", "batch")
    chosen |= {"q": visit.name("q"), "code": visit.name("code"), "having": visit.choice("having", _HAVING)}
    chosen["window"] = visit.choice("window", chart.WINDOWS)
    having = cast(Having | None, chosen["having"])
    search = replace(query, text=(chosen["q"] or "").strip(), any_code=chosen["code"], having=having)
    window = chosen["window"] or chart.fitting_window(read_finishing_span(connection, scope), now.at)
    bar_seconds = chart.WINDOWS[window] / chart.BARS
    buckets = read_throughput(connection, scope, chart.start_of(window, now.at), bar_seconds, chart.BARS)
    return visit.render(
        "overview",
        chosen=chosen,
        havings=_HAVING,
        live=live_workers(connection, now),
        windows=chart.WINDOWS,
        stats=read_stats(connection, now, visit.continuity, scope),
        needs={kind: (total, _oldest(visit, kind)) for kind, total in count_needs(connection, scope).items()},
        chart=chart.Chart(window, buckets),
        page=_task_page(visit, search),
    )


def _oldest(visit: Visit, kind: str) -> list[Case]:
    return cases_of(visit, select_needs(visit.connection, visit.scope, _NEEDS_SHOWN, kind=kind))


def _task_page(visit: Visit, search: TaskQuery) -> TaskPage:
    older, newer = visit.name("older"), visit.name("newer")
    edge = visit.seen([newer or older]).get(newer or older or "")
    backwards = bool(edge and newer)
    ids = select_ids(visit.connection, search, visit.asked_for(TASKS_A_PAGE), edge, newer=backwards)
    seen = visit.first_seen(ids, str, TASKS_A_PAGE)
    total: int | None = len(seen.items)
    if edge or seen.has_more:
        # A count of a search would tell what is written in the tasks that `may` hides.
        total = None if search.text else count_tasks(visit.connection, search)
    return TaskPage(
        read_listed(visit.connection, seen.items),
        total,
        has_newer=seen.has_more if backwards else bool(edge),
        has_older=backwards or seen.has_more,
        effects_failed=read_effects_failed(visit.connection, seen.items),
    )
