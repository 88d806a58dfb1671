"""All that needs a person, the oldest first."""

from starlette.responses import Response

from workflow.audit.needs import KINDS, count_needs, select_needs
from workflow.ui.choices import cases_of
from workflow.ui.visit import Visit

NEEDS_A_PAGE = 20


def page(visit: Visit) -> Response:
    visit.require_all()
    chosen, query = visit.filters("agent", "tenant", "batch")
    kind, skipped = visit.choice("kind", KINDS), visit.number("after", 0)
    keys = select_needs(visit.connection, query, visit.asked_for(NEEDS_A_PAGE), kind=kind, skipped=skipped)
    seen = visit.first_seen(keys, lambda key: key.task_id, NEEDS_A_PAGE)
    return visit.render(
        "inbox",
        chosen=chosen,
        kind=kind,
        counts=count_needs(visit.connection, query),
        cases=cases_of(visit, seen.items),
        skipped=skipped,
        next=skipped + seen.passed if seen.has_more else None,
    )
