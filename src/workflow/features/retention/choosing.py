"""Chooses the tasks to erase or prune."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TypeVar

from workflow.common.errors import DecisionRefused, InputError
from workflow.features.retention import erasing, pruning
from workflow.features.retention.erasing import Erasure
from workflow.features.retention.pruning import Pruning
from workflow.runtime.records import Records
from workflow.store.decisions import Author
from workflow.store.query import Filters, TaskQuery
from workflow.store.tasks import TaskRow, descendants, pages, read_rows, redos_of

T = TypeVar("T", Erasure, Pruning)


def erase_named(records: Records, ids: Sequence[str], author: Author | None) -> list[Erasure]:
    """Erase these tasks, with their redos and all that they started. With no author, it is a dry run.

    Raises DecisionRefused, and erases nothing, if one of them cannot be erased.
    """
    rows = _newest_first(_with_started(records, [_with_redos(records, records.rows(ids))]))
    planned = _each_task_once(erasing.erase(records.store, rows, None))
    if author is None:
        return planned
    if refused := next((each for each in planned if each.outcome == "refused"), None):
        raise DecisionRefused(f"Nothing was erased, because task {refused.task_id} cannot be. {refused.reason}")
    return _each_task_once(erasing.erase(records.store, rows, author))


def erase_matching(records: Records, filters: Filters, author: Author | None) -> list[Erasure]:
    """Erase the tasks that match, as far as they can be. With no author, it is a dry run."""
    chosen: Iterable[list[TaskRow]] = pages(records.store, _selection(records, filters), newest_first=True)
    if filters.get("older_than") is None:  # a redo has an age of its own
        chosen = (_with_redos(records, page) for page in chosen)
    rows = (row for row in _with_started(records, chosen) if row.erased_at is None)
    return _each_task_once(erasing.erase(records.store, rows, author))


def prune_matching(records: Records, filters: Filters, author: Author | None) -> list[Pruning]:
    """Prune the old tasks that match, as far as they can be. With no author, it is a dry run."""
    if filters.get("older_than") is None:
        raise InputError("Say how old a task must be to be pruned, with older_than.")
    selection = _selection(records, filters)
    before = selection.created_before
    found = pages(records.store, replace(selection, finished_before=before), newest_first=True)
    rows = _with_started(records, (_without_those_of_kept_callers(records, page) for page in found))
    # An undo may be much younger than the task that it undid.
    old = (row for row in rows if row.finished_at is not None and (before is None or row.finished_at < before))
    return _each_task_once(pruning.prune(records.store, old, author))


def _each_task_once(outcomes: Iterable[T]) -> list[T]:
    """The outcomes, less those about the copies in a task that goes whole."""
    found = list(dict.fromkeys(outcomes))
    pruned = {each.task_id for each in found if each.outcome in ("pruned", "would_prune")}
    erased = pruned | {each.task_id for each in found if each.outcome in ("erased", "would_erase")}
    outdone = {"erased_copy": erased, "would_erase_copy": erased, "erased": pruned, "would_erase": pruned}
    return [each for each in found if each.task_id not in outdone.get(each.outcome, ())]


def _without_those_of_kept_callers(records: Records, page: list[TaskRow]) -> list[TaskRow]:
    """The page less the tasks whose caller is not pruned. Those go with their caller, whose undo would need them."""
    callers = records.store.read(partial(read_rows, ids=[row.caller_id for row in page if row.caller_id]))
    standing = {id for id, row in callers.items() if row.prune_id is None}
    return [row for row in page if row.caller_id not in standing]


def _selection(records: Records, filters: Filters) -> TaskQuery:
    selection, age = records.query(filters), filters.get("older_than") or 0
    if not (age.total_seconds() if isinstance(age, timedelta) else age) >= 0:
        raise InputError("The age must be zero or more.")
    return selection


def _newest_first(rows: Iterable[TaskRow]) -> list[TaskRow]:
    return sorted({row.id: row for row in rows}.values(), key=lambda row: (row.created_at, row.id), reverse=True)


def _with_redos(records: Records, rows: list[TaskRow]) -> list[TaskRow]:
    """These tasks and the later redos of their rows, the newest first.

    Each later task of a batch's row holds the arguments of the earlier ones' calls, and mostly their input.
    """
    earliest: dict[str, float] = {}
    for row in rows:
        first = row.redo_of or row.id
        earliest[first] = min(row.created_at, earliest.get(first, row.created_at))
    redos = records.store.read(partial(redos_of, ids=list(earliest)))
    return _newest_first([*rows, *(redo for redo in redos if redo.created_at >= earliest[redo.redo_of or ""])])


def _with_started(records: Records, found: Iterable[list[TaskRow]]) -> Iterator[TaskRow]:
    """The tasks of each page, after their children, undos and notices, which hold their words too."""
    seen: set[str] = set()
    for page in found:
        started = records.store.read(partial(descendants, ids=[row.id for row in page]))
        for row in [*started[::-1], *page]:
            if row.id not in seen:
                yield row
            if row.caller_id or row.redo_of:
                seen.add(row.id)
