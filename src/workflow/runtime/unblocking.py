"""Lets blocked tasks go on once this process has what they lacked, such as a tool that an older worker did not have."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from workflow.common.codes import Decision, Status
from workflow.common.errors import DecisionRefused
from workflow.ledger.operation import Operation
from workflow.ledger.storage import read_operation
from workflow.runtime.forecast import MAY_LIFT, is_lifted
from workflow.runtime.resources import Resources
from workflow.store.claims import Claim, claim_named
from workflow.store.decisions import Author, TaskDecision
from workflow.store.tasks import PAGE, Log, TaskRow, blocked_rows, read_logs

_REASON = "The missing tool or reconciler is there now, or the attempt that hung is over."
_SCAN_SECONDS = 2.0
# However many tasks are blocked, listing them takes this share of the time at most.
_SCAN_SHARE = 0.02


class Unblocker:
    """Finds and retries such tasks. Its methods block, so an event loop calls them in a thread."""

    def __init__(self, resources: Resources) -> None:
        self._store, self._agents, self._features = resources.store, resources.agents, resources.features
        self._staying: dict[str, int] = {}  # the last step of each task that this process cannot help
        self._unexamined: list[TaskRow] = []
        self._next_scan_at = float("-inf")

    @property
    def is_part_way(self) -> bool:
        return bool(self._unexamined)

    @property
    def has_more(self) -> bool:
        return self.is_part_way or time.monotonic() >= self._next_scan_at

    def queue(self, rows: Sequence[TaskRow]) -> None:
        """Of these tasks, queue the blocked ones that can go on."""
        for row in self._lifted([row for row in rows if row.status == Status.BLOCKED and row.agent in self._agents]):
            with suppress(DecisionRefused):  # someone else has just moved it on
                self._store.write(partial(self._retry, row=row)).result()

    def claim(self, limit: int) -> list[Log]:
        """For a standing worker. Each is claimed as it is queued, or the worker that blocked it could take it again."""
        if not self._unexamined:
            self._scan()
        page, self._unexamined = self._unexamined[:PAGE], self._unexamined[PAGE:]
        lifted, claimed = self._lifted(page), []
        self._unexamined = lifted[limit:] + self._unexamined
        for row in lifted[:limit]:
            with suppress(DecisionRefused):
                claimed.append(self._store.write(partial(self._retry_and_claim, row=row)).result())
        return [log for log in claimed if log]

    def _scan(self) -> None:
        began = time.monotonic()
        rows = self._store.read(lambda connection: blocked_rows(connection, list(self._agents), MAY_LIFT))
        self._staying = {row.id: row.last_seq for row in rows if self._staying.get(row.id) == row.last_seq}
        self._unexamined = [row for row in rows if row.id not in self._staying]
        self._next_scan_at = began + max(_SCAN_SECONDS, (time.monotonic() - began) / _SCAN_SHARE)

    def _lifted(self, rows: Sequence[TaskRow]) -> list[TaskRow]:
        lifted, rows = [], [row for row in rows if row.code in MAY_LIFT]
        for log in self._store.read(lambda connection: read_logs(connection, rows)) if rows else ():
            if is_lifted(log, self._agents[log.row.agent], self._store, self._features):
                lifted.append(log.row)
            elif not ((operation := self._read(log.row.operation_id or "")) and operation.is_running):
                self._staying[log.row.id] = log.row.last_seq
        return lifted

    def _read(self, operation_id: str) -> Operation | None:
        return self._store.read(lambda connection: read_operation(connection, operation_id, self._store.clock.moment()))

    def _retry(self, connection: Any, row: TaskRow) -> None:
        author = Author(self._store.writer.id, _REASON, self._store.clock.moment())
        self._features.decisions.apply(connection, TaskDecision(row.id, Decision.RETRY, author, at_seq=row.last_seq))

    def _retry_and_claim(self, connection: Any, row: TaskRow) -> Log | None:
        self._retry(connection, row)
        return claim_named(connection, [Claim(row.id, self._store.writer.id, self._store.clock.now())])[0]
