"""Finds the unfinished task of a direct call that is made again. Calls that are made together share a query."""

import asyncio
from collections.abc import Sequence
from functools import partial
from weakref import WeakValueDictionary

from sqlalchemy import Connection, bindparam, select, text

from workflow.common.codes import BlockReason, Decision, Status
from workflow.database.store import Store
from workflow.database.tables import operations
from workflow.ledger.operation import SUCCEEDED
from workflow.log.steps import Blocked, Decided
from workflow.store.tasks import PAGE, TaskRow, read_rows, read_steps

# The condition is spelled as in the index `workflow_tasks_open_calls`.
_OPEN_CALLS = text(
    "SELECT id FROM workflow_tasks WHERE fingerprint IN :fingerprints AND role = 'call' AND finished_at IS NULL"
).bindparams(bindparam("fingerprints", expanding=True))


def open_calls(connection: Connection, fingerprints: Sequence[str]) -> dict[str, TaskRow]:
    """One for each fingerprint that has any: the oldest that can go on, or else the oldest that is blocked."""
    ids = connection.execute(_OPEN_CALLS, {"fingerprints": fingerprints}).scalars().all()
    if not ids:
        return {}
    overtaken = _overtaken(connection, ids)
    rows = [row for row in read_rows(connection, ids).values() if row.id not in overtaken]
    rows.sort(key=lambda row: (row.status == Status.BLOCKED, row.created_at, row.id), reverse=True)
    return {row.fingerprint: row for row in rows}


def _overtaken(connection: Connection, ids: Sequence[str]) -> set[str]:
    """Those that await approval, or were denied it, for what another task has done since. A new call replays that."""
    unapproved = {
        id: last.operation_id
        for id, (*_, last) in read_steps(connection, ids).items()
        if (isinstance(last, Blocked) and last.reason is BlockReason.APPROVAL)
        or (isinstance(last, Decided) and last.action is Decision.DENY)
    }
    if not unapproved:
        return set()
    asked_for = operations.c.id.in_(unapproved.values())
    done = set(connection.scalars(select(operations.c.id).where(asked_for, operations.c.status == SUCCEEDED.value)))
    return {id for id, operation_id in unapproved.items() if operation_id in done}


class OpenCalls:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[tuple[str, asyncio.Future[TaskRow | None]]] = []
        self._reader: asyncio.Task[None] | None = None
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def turn(self, fingerprint: str) -> asyncio.Lock:
        """Equal calls go one at a time. Otherwise none would find another's task, and each would ask for approval."""
        return self._turns.setdefault(fingerprint, asyncio.Lock())

    async def find(self, fingerprint: str) -> TaskRow | None:
        """By a query that starts after it is asked."""
        found: asyncio.Future[TaskRow | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((fingerprint, found))
        if self._reader is None or self._reader.done():
            self._reader = asyncio.create_task(self._read())
        return await found

    async def _read(self) -> None:
        while self._waiting:
            asked, self._waiting = self._waiting[:PAGE], self._waiting[PAGE:]
            try:
                rows = await self._store.read_async(partial(open_calls, fingerprints=[each for each, _ in asked]))
            except Exception as error:
                for _, found in asked:
                    if not found.done():
                        found.set_exception(error)
            else:
                for fingerprint, found in asked:
                    if not found.done():
                        found.set_result(rows.get(fingerprint))
