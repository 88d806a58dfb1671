"""Notices when a value that has just turned out to be sensitive is in what a task has already stored."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from workflow.features.masking.masker import Masker
from workflow.features.masking.remasking import learn_from_relatives, mask_again
from workflow.log import steps
from workflow.log.steps import Step


class EarlierSteps:
    def __init__(self, masker: Masker, task_ids: Sequence[str], stored: Iterable[Step] = ()) -> None:
        """`task_ids` names the tasks that this one follows up, the oldest first, and then itself."""
        self._masker, self._task_ids = masker, task_ids
        self._texts: list[str] = []
        self._keys: list[str] = []
        self._values_seen = 0
        self._has_words_outside_steps = self._keys_are_stale = False
        self.add(stored)

    def add(self, stored: Iterable[Step]) -> None:
        for step in stored:
            self._texts.extend(filter(None, (step.masked or step.content, step.message, step.trace)))
            if isinstance(step, steps.ToolPlanned) and step.content:
                self._keys.append(step.masked or step.content)
            # A verdict or a late result is an event, and a transactional tool's result is in its operation's row.
            self._has_words_outside_steps |= isinstance(step, steps.Reconciled) or (
                isinstance(step, steps.ToolPlanned) and step.effect == "transactional"
            )

    def catch_up(self, staged: list[Step]) -> Callable[[Any], None] | None:
        """Masks the staged steps in place. Returns what their commit must do for the stored ones, if anything."""
        new, self._values_seen = self._masker.values_since(self._values_seen)
        is_due = self._keys_are_stale  # an operation in hand would bring its old key back
        if new.given:
            keys = [step.masked or step.content or "" for step in staged if isinstance(step, steps.ToolPlanned)]
            self._keys_are_stale |= any(map(new.may_be_in, self._keys + keys))
            staged[:] = map(self._masker.mask_again, staged)
            is_due = self._keys_are_stale or self._has_words_outside_steps or any(map(new.may_be_in, self._texts))
        if is_due or len(self._task_ids) > 1:
            return partial(self._mask_stored, is_due=is_due, values_seen=self._values_seen)
        return None

    def _mask_stored(self, connection: Any, *, is_due: bool, values_seen: int) -> None:
        """The commit's own steps are stored by now. It may be called again, if the transaction is retried."""
        if is_due:
            mask_again(connection, self._task_ids, self._masker)
        if len(self._task_ids) > 1:
            learn_from_relatives(connection, self._task_ids, self._masker)
            if self._masker.values_since(values_seen)[0].given:
                mask_again(connection, self._task_ids[-1:], self._masker)
