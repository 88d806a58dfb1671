"""The list of batches, and one batch: its progress, its spending, what went wrong, and its pause."""

from collections import Counter
from dataclasses import replace

from starlette.responses import Response

from workflow.audit.batch_list import read_batches
from workflow.audit.causes import CauseQuery, read_left_undone, read_standings, read_tool_errors
from workflow.audit.needs import count_needs
from workflow.audit.spending import read_spent
from workflow.audit.task_list import count_tasks
from workflow.common.codes import Status
from workflow.common.errors import NotFound
from workflow.ui.listing import listed
from workflow.ui.pages.tools import MAX_CAUSES, messages_of
from workflow.ui.paging import Page
from workflow.ui.pausing import switch_of
from workflow.ui.visit import Visit

BATCHES_A_PAGE = 50


def list_page(visit: Visit) -> Response:
    visit.require_all()
    found = read_batches(visit.connection, visit.scope)
    return visit.render("batches", page=Page(found, BATCHES_A_PAGE, visit.number("page")))


def page(visit: Visit) -> Response:
    visit.require_all()
    connection, name = visit.connection, visit.required("name")
    if not (found := read_batches(connection, visit.scope, [name])):
        raise NotFound(f"There is no batch {name} for you to see. Choose one from the list of batches.")
    every_task = CauseQuery(batch=name, with_pruned=True, within=visit.scope)
    rows = replace(every_task, rows_only=True)
    standings, counts = read_standings(connection, rows), Counter[str]()
    for each in standings:
        counts[each.status] += each.tasks
    failures = [each for each in standings if each.status == Status.FAILED]
    examples = listed(visit, list(visit.seen(each.task_id for each in failures[:MAX_CAUSES])))
    left_undone = count_tasks(connection, replace(rows, having="effects_failed"))
    tool_errors = read_tool_errors(connection, every_task)
    return visit.render(
        "batch",
        batch=found[0],
        switch=switch_of(visit, name) if found[0].whole else None,
        spent=found[0].spent or read_spent(connection, every_task),
        counts={status.value: counts[status] for status in Status},
        with_tool_errors=sum(each.with_tool_errors for each in standings if each.status == Status.COMPLETED),
        undone=count_tasks(connection, replace(rows, undone=True)),
        needs=count_needs(connection, every_task),
        failures=failures,
        failure_messages={each.row.id: each.row.message for each in examples if not each.is_withheld},
        left_undone=left_undone,
        left_causes=read_left_undone(connection, rows) if left_undone else [],
        tool_errors=tool_errors,
        error_messages=messages_of(visit, tool_errors[:MAX_CAUSES]),
        most=MAX_CAUSES,
    )
