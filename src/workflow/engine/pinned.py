"""Decisions that hold only for the state that a person was shown."""

from dataclasses import replace
from functools import partial
from typing import Unpack

from workflow.common.codes import Decision
from workflow.database.store import Store
from workflow.engine.operator import Operator, Terms
from workflow.features.batches.control import set_paused
from workflow.features.undo.decisions import apply_undo
from workflow.runtime.records import Records
from workflow.wiring import store_at


class PinnedOperator(Operator):
    """An operator whose decisions are refused, under the lock that stores them, if their subject has moved on."""

    def __init__(self, beside: Store) -> None:
        """It opens the log of `beside` anew, so that its writer ends with it."""
        url = beside.database.url.render_as_string(hide_password=False)
        self._records = Records(store_at(url, clock=beside.clock), {}, masked=True)

    def decide_at(self, id: str, seq: int | None, action: Decision, **terms: Unpack[Terms]) -> None:
        """Approve, deny, retry or cancel a task whose last step is still `seq`."""
        self._apply(replace(self._decision(id, action, terms), at_seq=seq), undo=terms.get("undo", False))

    def undo_at(self, id: str, seq: int, undos: int, *, by: str, reason: str | None) -> None:
        """Undo a task whose last step is still `seq`, and which has had just so many `undos`."""
        author = self._records.author(by, reason)
        self.open().write(partial(apply_undo, task_id=id, author=author, seen=(seq, undos))).result()

    def pause_at(self, name: str, event_id: int, *, paused: bool, by: str, reason: str | None) -> bool:
        """Pause or unpause a batch, unless someone has since the event `event_id`. Returns whether it did."""
        return set_paused(self.open(), name, self._records.author(by, reason), paused=paused, seen_event=event_id)
