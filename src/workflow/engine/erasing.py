"""Chooses the tasks to erase."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from workflow.core.errors import DecisionRefused, InputError
from workflow.core.text import label
from workflow.database.store import Store
from workflow.engine.records import Records
from workflow.store import erasing
from workflow.store.decisions import Author
from workflow.store.erasing import Erasure
from workflow.store.tasks import Selection, TaskRow, pages


def erase_named(records: Records, ids: Sequence[str], author: Author | None) -> list[Erasure]:
    """With no author, changes nothing."""
    rows = sorted(set(records.rows(ids)), key=lambda row: (row.created_at, row.id), reverse=True)
    planned = list(erasing.erase(records.store, rows, None))
    if author is None:
        return planned
    if refused := next((each for each in planned if each.reason), None):
        raise DecisionRefused(f"Nothing was erased, because task {refused.task_id} cannot be. {refused.reason}")
    return list(erasing.erase(records.store, rows, author))


def erase_matching(
    store: Store, tenant: str | None, older_than: float | timedelta | None, author: Author | None
) -> list[Erasure]:
    return list(erasing.erase(store, _unerased(store, tenant, older_than), author))


def _unerased(store: Store, tenant: str | None, older_than: float | timedelta | None) -> Iterable[TaskRow]:
    seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
    # None means "any tenant" to a selection, so nothing else may turn into it.
    if not isinstance(tenant, str | None) or not (seconds is None or seconds >= 0):
        raise InputError("The tenant must be text, and the age zero or more.")
    before = None if seconds is None else store.clock.now() - seconds
    found = pages(store, Selection(tenant=label(tenant), created_before=before), newest_first=True)
    return (row for page in found for row in page if row.erased_at is None)
