"""One task, and the whole text of one of its steps."""

from starlette.responses import PlainTextResponse, Response

from workflow.audit.excerpts import read_step_text
from workflow.audit.needs import needs_of_task
from workflow.audit.timeline import read_timeline
from workflow.common.errors import NotFound
from workflow.database.liveness import live_workers
from workflow.ui import formats, task_page
from workflow.ui.choices import cases_of, task_case
from workflow.ui.paging import Page
from workflow.ui.rendering import HEADERS
from workflow.ui.visit import Visit


def page(visit: Visit) -> Response:
    id, connection = visit.required("id"), visit.connection
    pages = {key: visit.number(key) for key in ("calls", "reports", "steps")}
    row = visit.row(id)
    timeline, live = read_timeline(connection, id), live_workers(connection, visit.now)
    own = [each for each in timeline.started if each.depth == 1]
    first = sorted(own, key=lambda each: each.status == "completed")[: task_page.STARTED_SHOWN]
    failed = timeline.task.effects_failed[: task_page.STARTED_SHOWN]
    seen = visit.seen([*(each.id for each in first), *(each.task_id for each in failed)])
    return visit.render(
        "task",
        timeline=timeline,
        task=timeline.task,
        dead_worker=None if row.worker in live else row.worker,
        lacks_worker=not live and row.due_at is not None,
        pages={key: number for key, number in pages.items() if number > 1},
        cases=cases_of(visit, needs_of_task(connection, visit.log(id)[0], task_page.CALLS_A_PAGE)),
        whole_task=task_case(visit, id),
        started=[each for each in first if each.id in seen],
        started_count=len(own),
        effects_failed=[each for each in failed if each.task_id in seen],
        calls=Page(task_page.calls(timeline), task_page.CALLS_A_PAGE, pages["calls"]),
        reports=Page(task_page.reports(timeline), task_page.CALLS_A_PAGE, pages["reports"]),
        moments=Page(timeline.moments(), task_page.STEPS_A_PAGE, pages["steps"]),
        page_of=task_page.page_of_steps(timeline),
        longest=max((entry.seconds or 0 for entry in timeline.entries), default=0),
    )


def step_text(visit: Visit) -> Response:
    id, seq = visit.required("task"), visit.number("seq")
    if (text := read_step_text(visit.connection, visit.row(id).id, seq)) is None:
        raise NotFound(f"Task {id} has no text at step {seq}. It may have been erased.")
    return PlainTextResponse(formats.visible(text), headers=HEADERS)
