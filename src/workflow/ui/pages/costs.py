"""What the model's responses have cost, by day and by tenant."""

from collections import defaultdict

from starlette.responses import Response

from workflow.audit.causes import Period
from workflow.audit.spending import Spent, read_daily, total
from workflow.ui.days import shown_days
from workflow.ui.listing import figures_filter
from workflow.ui.paging import Page
from workflow.ui.visit import Visit

TENANTS_A_PAGE = 50


def page(visit: Visit) -> Response:
    visit.require_all()
    (only, query), days = figures_filter(visit), shown_days(visit)
    daily = read_daily(visit.connection, query, Period(days.start, days.stop))
    of_day, of_tenant = defaultdict[int, list[Spent]](list), defaultdict[str | None, list[Spent]](list)
    for (day, tenant), spent in daily.items():
        of_day[day].append(spent)
        of_tenant[tenant].append(spent)
    by_tenant = [(tenant, total(parts)) for tenant, parts in of_tenant.items()]
    by_tenant.sort(key=lambda each: (-each[1].priced_cost, each[0] or ""))
    return visit.render(
        "costs",
        only=only,
        days=days,
        spent=total(daily.values()),
        by_day=[(day, total(of_day[day])) for day in reversed(days)],
        by_tenant=Page(by_tenant, TENANTS_A_PAGE, visit.number("page")),
    )
