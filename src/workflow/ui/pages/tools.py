"""The tools, those that fail most first, each with its causes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from starlette.responses import Response

from workflow.audit.causes import (
    Cause,
    Period,
    count_answered_calls,
    read_error_message,
    read_tool_errors,
    read_unknown_outcomes,
)
from workflow.ui.days import shown_days
from workflow.ui.listing import figures_filter, is_withheld
from workflow.ui.paging import Page
from workflow.ui.visit import Visit

TOOLS_A_PAGE = 20
# A tool can give any number of codes of its own.
MAX_CAUSES = 10


class ToolFailures(NamedTuple):
    name: str
    calls: int
    failures: int
    causes: Sequence[Cause]


def page(visit: Visit) -> Response:
    visit.require_all()
    connection, (only, query), days = visit.connection, figures_filter(visit), shown_days(visit)
    period = Period(days.start, days.stop)
    calls, causes = count_answered_calls(connection, query, period), defaultdict[str, list[Cause]](list)
    for cause in read_unknown_outcomes(connection, query, period):
        causes[cause.tool or ""].append(cause)
        calls[cause.tool or ""] = calls.get(cause.tool or "", 0) + (cause.calls or 0)
    for cause in read_tool_errors(connection, query, period):
        causes[cause.tool or ""].append(cause)
    tools = [
        ToolFailures(name, count, sum(each.calls or 0 for each in causes[name]), causes[name])
        for name, count in calls.items()
    ]
    tools.sort(key=lambda each: (-each.failures, -each.calls, each.name))
    shown = Page(tools, TOOLS_A_PAGE, visit.number("page"))
    messages = messages_of(visit, [cause for tool in shown.items for cause in tool.causes[:MAX_CAUSES]])
    return visit.render("tools", only=only, days=days, page=shown, messages=messages, most=MAX_CAUSES)


def messages_of(visit: Visit, causes: Sequence[Cause]) -> dict[Cause, str | None]:
    """For each cause of an error, what the tool said in one task, if the viewer may see that task."""
    errors = [cause for cause in causes if cause.code]
    seen = visit.seen(cause.task_id for cause in errors)
    found = {cause: read_error_message(visit.connection, cause) for cause in errors if cause.task_id in seen}
    return {cause: text for cause, (seq, text) in found.items() if not is_withheld(visit, cause.task_id, seq)}
