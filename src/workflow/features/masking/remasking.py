"""Hides a value in rows that were stored before it was known to be sensitive.

Only what is shown changes: `masked`, `message` and `trace`. `first_shown` keeps the three as they were first written,
so that `verify` can tell that the change only hid something, and a seal that was made before it still holds.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, cast

from sqlalchemy import Connection, Row, Select, select

from workflow.common.text import Json, dumps, loads
from workflow.database.tables import events, operations, steps, tasks
from workflow.features.masking.masker import Masker
from workflow.log.codec import Kind, StepRow, decode
from workflow.log.masking import shown_key
from workflow.log.steps import Reconciled, Step, ToolPlanned
from workflow.runtime.claimed import ClaimedTask
from workflow.runtime.seams import Observer
from workflow.store.commit import Append, Commit, CommitPart, Stage
from workflow.store.tasks import Log

Shown = Sequence[str | None]  # masked, message and trace

_STEPS = select(*(steps.c[name] for name in StepRow._fields), steps.c.first_shown)


def first_shown(stored: str) -> Shown:
    """What a row first showed, from its `first_shown` cell. A damaged cell gives what nothing was ever shown as."""
    with suppress(ValueError):
        match loads(stored):
            case [str() | None as masked, str() | None as message, str() | None as trace, _]:
                return masked, message, trace
    return stored, stored, stored


def first_shown_cell(first: Shown, now: Shown) -> str:
    """The `first_shown` cell of a row that once showed `first`.

    Its last part ties it to what is shown now, so that neither can be changed alone.
    """
    return dumps([*first, hashlib.sha256(dumps([first, now]).encode()).hexdigest()[:16]])


def mask_again(connection: Connection, task_ids: Sequence[str], masker: Masker) -> None:
    """Hide the masker's values in the steps, events and operations of these tasks and of those that they started.

    Each task's row is locked, as an erasure would lock it, so that no words come back.
    """
    connection.execute(_row(task_ids[0]).with_for_update()).all()  # see `learn_from_relatives`
    for task_id in _with_those_they_started(connection, task_ids):
        connection.execute(_row(task_id).with_for_update()).all()
        keys = _mask_steps(connection, task_id, masker)
        for event in connection.execute(select(events).where(events.c.task_id == task_id)).all():
            masked = event.content and masker.data_again(event.masked or event.content)
            now = (masked or event.masked, event.message and masker.text_again(event.message), None)
            if changes := _changes(event, (event.masked, event.message, None), now):
                del changes["trace"]
                connection.execute(events.update().where(events.c.id == event.id).values(changes))
        _mask_operations(connection, task_id, keys, masker)


def learn_from_relatives(connection: Connection, task_ids: Sequence[str], masker: Masker) -> None:
    """Teaches a follow-up's masker what other follow-ups have hidden in the history that it shares with them.

    They hold the first task's row while they do so. So either this sees their work, or they see this commit's steps.
    """
    connection.execute(_row(task_ids[0]).with_for_update(read=True)).all()
    others = select(tasks.c.id).where(tasks.c.parent_id.in_(task_ids), tasks.c.id.not_in(task_ids))
    masked_later = select(steps.c.content, steps.c.masked).where(
        others.exists(), steps.c.task_id.in_(task_ids), steps.c.first_shown.is_not(None), steps.c.masked.is_not(None)
    )
    for content, masked in connection.execute(masked_later).all():
        masker.learn_hidden(content, masked)


def _row(task_id: str) -> Select[Any]:
    return select(tasks.c.id).where(tasks.c.id == task_id)


def _with_those_they_started(connection: Connection, task_ids: Sequence[str]) -> list[str]:
    """The ids of these tasks, and of their children, undos, notices and follow-ups at any depth.

    A child, an undo and a notice hold what their caller told them, and a follow-up may quote its parent. A follow-up in
    mid-commit holds its own row and wants its parent's, so it is passed over, and masks itself.
    """
    found, level = dict.fromkeys(task_ids), task_ids
    while level:
        follows, is_over = tasks.c.parent_id.in_(level), tasks.c.finished_at.is_not(None)
        at_rest = select(tasks.c.id).where(tasks.c.caller_id.in_(level) | (follows & is_over))
        unfinished = select(tasks.c.id).where(follows, ~is_over).with_for_update(skip_locked=True)
        started = [*connection.scalars(unfinished), *connection.scalars(at_rest)]
        level = sorted({id for id in started if id not in found})
        found |= dict.fromkeys(level)
    return list(found)


def _mask_steps(connection: Connection, task_id: str, masker: Masker) -> dict[str, str | None]:
    """Mask a task's steps again. Returns the keys of the operations that it planned, as they are now shown."""
    keys, of_task = {}, steps.c.task_id == task_id
    for row in connection.execute(_STEPS.where(of_task).order_by(steps.c.seq)).all():
        step = masker.mask_again(decode(StepRow._make(row[:-1])))
        if changes := _changes(row, (row.masked, row.message, row.trace), (step.masked, step.message, step.trace)):
            connection.execute(steps.update().where(of_task, steps.c.seq == row.seq).values(changes))
        if row.kind == Kind.TOOL_PLANNED and row.operation_id:
            keys[row.operation_id] = shown_key(step.masked or step.content)
    return keys


def _mask_operations(connection: Connection, task_id: str, keys: dict[str, str | None], masker: Masker) -> None:
    """Mask the keys and results of a task's operations again.

    What is shown of an operation is no part of its state, so its version stays.
    """
    named = select(steps.c.operation_id).where(steps.c.task_id == task_id)
    owned = select(operations).where(operations.c.id.in_(named), operations.c.task_id == task_id)
    for row in connection.execute(owned.order_by(operations.c.id).with_for_update()).all():
        masked = (row.result and masker.data_again(row.masked_result or row.result)) or row.masked_result
        key = row.key and keys.get(row.id, row.key)
        if (key, masked) != (row.key, row.masked_result):
            connection.execute(
                operations.update().where(operations.c.id == row.id).values(key=key, masked_result=masked)
            )


def _changes(row: Row[*tuple[Any, ...]], before: Shown, now: Shown) -> Json:
    """The columns to update when what a row shows goes from `before` to `now`. Empty if those are the same."""
    if now == before:
        return {}
    cell = first_shown_cell(first_shown(row.first_shown) if row.first_shown else before, now)
    return dict(zip(("masked", "message", "trace"), now, strict=True)) | {"first_shown": cell}


class RemaskingObserver(Observer):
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
            if isinstance(step, ToolPlanned) and step.content:
                self._keys.append(step.masked or step.content)
            # A verdict or a late result is an event, and a transactional tool's result is in its operation's row.
            self._has_words_outside_steps |= isinstance(step, Reconciled) or (
                isinstance(step, ToolPlanned) and step.effect == "transactional"
            )

    def before_commit(self, staged: list[Step], parts: list[CommitPart]) -> None:
        new, self._values_seen = self._masker.values_since(self._values_seen)
        is_due = self._keys_are_stale  # an operation in hand would bring its old key back
        if new.given:
            keys = [step.masked or step.content or "" for step in staged if isinstance(step, ToolPlanned)]
            self._keys_are_stale |= any(map(new.may_be_in, self._keys + keys))
            staged[:] = map(self._masker.mask_again, staged)
            is_due = self._keys_are_stale or self._has_words_outside_steps or any(map(new.may_be_in, self._texts))
        if is_due or len(self._task_ids) > 1:
            parts.append(Remasking(self._masker, self._task_ids, is_due, self._values_seen))


def earlier_steps_observer(task: ClaimedTask, log: Log | None) -> RemaskingObserver | None:
    return RemaskingObserver(task, log) if task.masker else None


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
