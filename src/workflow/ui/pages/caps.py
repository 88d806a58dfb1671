"""Each cap, and how much of it is spent."""

from decimal import Decimal

from starlette.responses import Response

from workflow.features.caps.reports import MAX_SHOWN, read_caps
from workflow.ui.visit import Visit


def page(visit: Visit) -> Response:
    visit.require_all()
    uses = read_caps(visit.connection, visit.now.at, visit.scope)
    seen = visit.seen(each.task_id for use in uses for each in use.sums)
    return visit.render("caps", uses=uses, seen=seen, most=MAX_SHOWN, exact=lambda amount: f"{Decimal(amount):,f}")
