"""What a driver has in hand between its claim and its last commit."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from workflow.core.codes import Resumed
from workflow.ledger.attempt import RunningAttempt
from workflow.ledger.operation import Operation
from workflow.ledger.storage import read_operation
from workflow.log.steps import Kind, Step
from workflow.loop.actions import Observed, Write
from workflow.loop.state import State
from workflow.runtime.driving.journal import Journal
from workflow.runtime.resources import PreparedAgent, Resources
from workflow.runtime.runs import Run


class HeldTask:
    """Only the driver's own coroutine stages and commits. Whatever runs beside it posts to the inbox."""

    def __init__(self, resources: Resources, ready: PreparedAgent, run: Run, journal: Journal) -> None:
        self.resources, self.prepared, self.run, self.journal = resources, ready, run, journal
        self.store = resources.store
        self.now = resources.store.clock.now
        self.observed = Observed()
        self.unlaunched: list[RunningAttempt] = []  # their start is staged
        self.launched: set[RunningAttempt] = set()
        self.unrecorded: list[RunningAttempt] = []  # their end is staged
        self._inbox: deque[Callable[[], None]] = deque()
        self._woken: asyncio.Future[None] | None = None

    @property
    def state(self) -> State:
        return self.journal.state

    def record(self, record: Write) -> None:
        self.journal.stage(record.steps, record.operation)
        if record.operation:
            self.observed.operations.pop(record.operation.id, None)

    def stage(self, *steps: Step) -> None:
        self.journal.stage(steps)

    async def commit(self, start: tuple[Step, Operation] | None = None) -> bool:
        """Store what is staged, and only then launch the attempts that it starts."""
        started = await self.journal.commit(start=start) if start or self.journal.staged else True
        self.committed()
        return started

    def committed(self) -> None:
        for attempt in self.unrecorded:
            attempt.leave(recorded=True)
        self.unrecorded.clear()
        for attempt in self.unlaunched:
            self.launch(attempt)
        self.unlaunched.clear()

    def launch(self, attempt: RunningAttempt) -> None:
        self.launched.add(attempt)
        with self.journal.observer.attempt(attempt.context.call_id, attempt.context.operation_id):
            attempt.launch()

    async def commit_news(self) -> None:
        """Like `commit`, but a task that only woke to look around leaves no step."""
        if not is_only_waking(self.journal.staged):
            await self.commit()

    async def look(self, operation_id: str) -> Operation | None:
        await self.commit_news()
        found = await self.store.read_async(lambda connection: read_operation(connection, operation_id, self.now()))
        if found and self.journal.worker in found.workers:
            found = found._replace(alive=True)  # whatever has become of our lease
        self.observed.operations[operation_id] = found
        return found

    @asynccontextmanager
    async def user_code(self) -> AsyncIterator[None]:
        """Commits first, since user code may be slow or may kill the process."""
        task_id = self.state.task_id
        await self.commit()
        await self.resources.gate.enter(task_id)
        try:
            yield
        finally:
            self.resources.gate.leave(task_id)

    def post(self, news: Callable[[], None]) -> None:
        self._inbox.append(news)
        self.wake()

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    async def next_news(self, timeout: float | None) -> None:
        """Sleep until something is posted, `wake` is called or the time is up. Then take in what was posted."""
        if not self._inbox:
            loop = asyncio.get_running_loop()
            self._woken = loop.create_future()
            timer = None if timeout is None else loop.call_later(timeout, self.wake)
            try:
                await self._woken
            finally:
                if timer:
                    timer.cancel()
        while self._inbox:
            self._inbox.popleft()()


def is_only_waking(staged: Sequence[Step]) -> bool:
    return len(staged) == 1 and staged[0].kind is Kind.RESUMED and staged[0].status == Resumed.WAKE
