"""Reading the log as an auditor, and erasing from it. Whatever these return is masked."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Unpack

from workflow.audit import reports
from workflow.audit.checks import Breach
from workflow.audit.queries import AuditFilters, Rows
from workflow.audit.timeline import Timeline, read_request, read_timeline
from workflow.audit.verify import Verification
from workflow.core.errors import DecisionRefused, InputError
from workflow.core.text import Json, label
from workflow.database.store import Store
from workflow.store import erasing
from workflow.store.decisions import Author
from workflow.store.erasing import Erasure
from workflow.store.tasks import Selection, TaskRow


class Auditing(ABC):
    @abstractmethod
    def open(self) -> Store: ...

    @abstractmethod
    def _rows(self, ids: Sequence[str]) -> list[TaskRow]: ...

    @abstractmethod
    def _author(self, by: str | None, reason: str | None) -> Author: ...

    def audit(self, name: str, **filters: Unpack[AuditFilters]) -> list[Json]:
        """The rows of a named report."""
        return list(Rows(self.open().database, reports.report(name), filters))

    def export(self, view: str = "steps", **filters: Unpack[AuditFilters]) -> Rows:
        """Every row of an audit view, streamed from one snapshot."""
        return Rows(self.open().database, reports.export(view), filters)

    def verify(self) -> list[Breach]:
        """Each place where the log breaks a guarantee. Empty for a sound log."""
        return list(Verification(self.open().database))

    def timeline(self, id: str) -> Timeline:
        """The story of a task, found by its own id or that of an operation, a call, a response or a request."""
        return self.open().read(lambda connection: read_timeline(connection, id))

    def request_body(self, id: str, turn: int, *, attempt: int | None = None) -> Json:
        """What was sent to the model in a turn, counted from 1. By default, in that turn's last attempt."""
        return self.open().read(lambda connection: read_request(connection, id, turn, attempt))

    def erase(
        self,
        *ids: str,
        tenant: str | None = None,
        older_than: float | timedelta | None = None,
        dry_run: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> list[Erasure]:
        """Remove tasks' content for good. Their operations are still never repeated.

        Of tasks named by id, none is erased if one is refused. Of those that match `tenant` and `older_than` (seconds
        since they were submitted), the refused ones are listed and the rest are erased.
        """
        if bool(ids) == (tenant is not None or older_than is not None):
            raise InputError("Say what to erase: either task ids, or a tenant, an age or both.")
        store, author = self.open(), None if dry_run else self._author(by, reason)
        if not ids:
            return list(erasing.erase(store, self._unerased(tenant, older_than), author))
        rows = sorted(set(self._rows(ids)), key=lambda row: (row.created_at, row.id), reverse=True)
        planned = list(erasing.erase(store, rows, None))
        if dry_run:
            return planned
        if refused := next((each for each in planned if each.reason), None):
            raise DecisionRefused(f"Nothing was erased, because task {refused.task_id} cannot be. {refused.reason}")
        return list(erasing.erase(store, rows, author))

    def _unerased(self, tenant: str | None, older_than: float | timedelta | None) -> Iterable[TaskRow]:
        store = self.open()
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        # None means "any tenant" to a selection, so nothing else may turn into it.
        if not isinstance(tenant, str | None) or not (seconds is None or seconds >= 0):
            raise InputError("The tenant must be text, and the age zero or more.")
        before = None if seconds is None else store.clock.now() - seconds
        pages = store.pages(Selection(tenant=label(tenant), created_before=before), newest_first=True)
        return (row for page in pages for row in page if row.erased_at is None)
