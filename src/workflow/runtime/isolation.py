"""Finds out which task kills its process, by running that task's code alone."""

import asyncio
from collections import Counter


class Isolation:
    """Lets one task run user code with no other beside it, so that a crash can be blamed on that task."""

    def __init__(self) -> None:
        self._inside: Counter[str] = Counter()
        self.alone: str | None = None
        self._turn = asyncio.Lock()
        self._opened = asyncio.Event()
        self._left = asyncio.Event()

    def is_open_to(self, task_id: str) -> bool:
        # A task with a tool running may start another. Held back, it might never leave for the one that waits.
        return self.alone in (None, task_id) or task_id in self._inside

    async def enter(self, task_id: str) -> None:
        while not self.is_open_to(task_id):
            await self._opened.wait()
        self._inside[task_id] += 1

    def leave(self, task_id: str) -> None:
        self._inside[task_id] -= 1
        if not self._inside[task_id]:
            del self._inside[task_id]
            self._left.set()

    async def begin(self, task_id: str) -> None:
        await self._turn.acquire()
        self.alone = task_id
        self._opened.clear()
        while self._inside.keys() - {task_id}:
            self._left.clear()
            await self._left.wait()

    def end(self, task_id: str) -> None:
        if self.alone == task_id:
            self.alone = None
            self._opened.set()
            self._turn.release()
