"""The pause of a batch: its button, and what became of it. As for a task, a decision leads to a page with no button."""

from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response

from workflow.audit.decided import Decided, PauseState, paused_since, read_pause
from workflow.common.errors import InputError, NotFound
from workflow.engine.pinned import PinnedOperator
from workflow.ui.forms import Typed, reason_in
from workflow.ui.rendering import redirect
from workflow.ui.visit import Asking, Visit

_ACTIONS = ("pause", "unpause")


class Switch(NamedTuple):
    """A batch's pause, for the macro `pause` of `decisions.html`."""

    batch: str
    action: str  # what would change it
    url: str | None  # of its form, if the viewer may do that
    last: Decided | None


def switch_of(visit: Visit, batch: str) -> Switch | None:
    """None unless the whole batch is in the viewer's scope."""
    if (state := read_pause(visit.connection, batch, visit.scope)) is None:
        return None
    action = _ACTIONS[state.is_paused]
    url = visit.urls("/pause", batch=batch, event=state.event_id) if visit.viewer.may(action, None) else None
    return Switch(batch, action, url, state.last)


def page(visit: Visit, status: int = 200) -> Response:
    batch, state = _named(visit)
    decided = paused_since(visit.connection, batch, visit.number("event", 0))
    values = {"decided": decided, "is_refused": status != 200, "batch": batch, "is_paused": state.is_paused}
    return visit.render("decided", status, row=None, undo=None, **values)


def pause(asking: Asking, typed: Typed) -> Response:
    if (action := typed.get("choice")) not in _ACTIONS:
        raise InputError("That is not a choice for a batch. Open the batch, and use its button.")
    with asking.visit() as visit:
        batch, event = _named(visit)[0], visit.number("event", 0)
        if not visit.viewer.may(action, None):
            raise HTTPException(403, f"You may not {action} a batch. Ask whoever runs this site who may.")
    with PinnedOperator(asking.store) as operator:
        if operator.pause_at(batch, event, paused=action == "pause", by=asking.viewer.name, reason=reason_in(typed)):
            return redirect(visit.urls("/pause", batch=batch, event=event))
    with asking.visit() as visit:
        return page(visit, 409)


def _named(visit: Visit) -> tuple[str, PauseState]:
    visit.require_all()
    if (state := read_pause(visit.connection, batch := visit.required("batch"), visit.scope)) is None:
        raise NotFound(f"There is no batch {batch} whose tasks are all yours to see.")
    return batch, state
