"""Looks for each new call's unfinished task. Calls share a query, as their writes share a commit."""

import asyncio
from functools import partial
from weakref import WeakValueDictionary

from workflow.database.store import Store
from workflow.features.direct.storage import open_calls
from workflow.store.tasks import PAGE, TaskRow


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
