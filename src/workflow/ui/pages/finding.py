"""The box at the top of every page."""

from contextlib import suppress

from starlette.responses import Response

from workflow.audit.timeline import find_task, read_timeline
from workflow.common.errors import InputError, NotFound
from workflow.ui import task_page
from workflow.ui.pages.operation import seen_history
from workflow.ui.rendering import redirect
from workflow.ui.visit import Visit


def page(visit: Visit) -> Response:
    """Redirect to whatever has the id that was typed, or else to a search for it."""
    typed = visit.name("q") or ""
    for id in dict.fromkeys([typed, typed.strip()]):
        with suppress(NotFound, InputError):  # no task has this id, or several do: the list shows which
            return redirect(_place_of(visit, id))
    return redirect(f"{visit.urls('/', q=typed.strip())}#tasks")


def _place_of(visit: Visit, id: str) -> str:
    try:
        task_id, kind = find_task(visit.connection, id)
    except NotFound:
        # One that was put back after a restore has a page, though it has no task.
        task_id, kind = "", "operation"
    if kind == "operation":
        seen_history(visit, id)
        return visit.urls.operation(id)
    visit.row(task_id)
    if kind == "task":
        return visit.urls.task(task_id)
    timeline = read_timeline(visit.connection, id)
    seq = next((entry.step.seq for entry in timeline.entries if entry.matches), 1)
    return f"{visit.urls.task(task_id, steps=task_page.page_of_steps(timeline)[seq])}#step-{seq}"
