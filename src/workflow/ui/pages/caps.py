"""Each cap, and how much of it is spent."""

from decimal import Decimal

from starlette.responses import Response

from workflow.features.caps.reports import MAX_SHOWN, read_arguments, read_caps
from workflow.ui.visit import Visit


def page(visit: Visit) -> Response:
    visit.require_all()
    uses = read_caps(visit.connection, visit.now.at, visit.scope)
    sums = [each for use in uses for each in use.sums]
    seen = visit.seen(each.task_id for each in sums)
    calls = read_arguments(visit.connection, [each.figures.operation_id for each in sums if each.task_id in seen])
    return visit.render("caps", uses=uses, calls=calls, most=MAX_SHOWN, exact=lambda amount: f"{Decimal(amount):,f}")
