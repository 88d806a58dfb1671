"""Notices when a value that has just turned out to be sensitive is in what a task has already stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

from workflow.features.masking.masker import Masker
from workflow.features.masking.remasking import learn_from_relatives, mask_again
from workflow.log import steps
from workflow.log.steps import Step
from workflow.runtime.claimed import ClaimedTask
from workflow.runtime.seams import Observer
from workflow.store.commit import Append, Commit, CommitPart, Stage
from workflow.store.tasks import Log


class EarlierSteps(Observer):
    """Adds a `Remasking` to each commit that may need one."""

    def __init__(self, task: ClaimedTask, log: Log | None) -> None:
        self._task = task
        self.reloaded(log)

    def reloaded(self, log: Log | None) -> None:
        self._masker = cast(Masker, self._task.masker)
        # Of the tasks that this one follows up, the oldest first, and then its own.
        self._task_ids = log.task_ids if log else [self._task.state.task_id]
        self._texts: list[str] = []
        self._keys: list[str] = []
        self._values_seen = 0
        self._has_words_outside_steps = self._keys_are_stale = False
        self.stored(log.all_steps() if log else ())

    def stored(self, stored: Sequence[Step]) -> None:
        for step in stored:
            self._texts.extend(filter(None, (step.masked or step.content, step.message, step.trace)))
            if isinstance(step, steps.ToolPlanned) and step.content:
                self._keys.append(step.masked or step.content)
            # A verdict or a late result is an event, and a transactional tool's result is in its operation's row.
            self._has_words_outside_steps |= isinstance(step, steps.Reconciled) or (
                isinstance(step, steps.ToolPlanned) and step.effect == "transactional"
            )

    def before_commit(self, staged: list[Step], parts: list[CommitPart]) -> None:
        new, self._values_seen = self._masker.values_since(self._values_seen)
        is_due = self._keys_are_stale  # an operation in hand would bring its old key back
        if new.given:
            keys = [step.masked or step.content or "" for step in staged if isinstance(step, steps.ToolPlanned)]
            self._keys_are_stale |= any(map(new.may_be_in, self._keys + keys))
            staged[:] = map(self._masker.mask_again, staged)
            is_due = self._keys_are_stale or self._has_words_outside_steps or any(map(new.may_be_in, self._texts))
        if is_due or len(self._task_ids) > 1:
            parts.append(Remasking(self._masker, self._task_ids, is_due, self._values_seen))


def earlier_steps_observer(task: ClaimedTask, log: Log | None) -> EarlierSteps | None:
    return EarlierSteps(task, log) if task.masker else None


@dataclass(frozen=True, slots=True)
class Remasking(CommitPart):
    """Hides in stored steps what a task has just learnt, and in its own steps what its relatives have."""

    masker: Masker
    task_ids: Sequence[str]
    is_due: bool  # the stored steps may hold a new value
    values_seen: int

    stage = Stage.REWRITE

    @classmethod
    def store(cls, commit: Commit, parts: Sequence[tuple[Append, Self]]) -> None:
        for _, part in parts:
            if part.is_due:
                mask_again(commit.connection, part.task_ids, part.masker)
            if len(part.task_ids) > 1:
                learn_from_relatives(commit.connection, part.task_ids, part.masker)
                if part.masker.values_since(part.values_seen)[0].given:
                    mask_again(commit.connection, part.task_ids[-1:], part.masker)
