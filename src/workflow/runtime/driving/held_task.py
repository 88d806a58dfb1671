"""What a driver has in hand between its claim and its last commit."""

import asyncio
from collections import ChainMap, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from workflow.common.codes import Role
from workflow.features.undo.storage import is_shared
from workflow.ledger import lookalikes
from workflow.ledger.attempt import RunningAttempt
from workflow.ledger.operation import FAILED, NEW, SUCCEEDED, OpenAttempt, Operation, Rewind
from workflow.ledger.storage import read_operation
from workflow.log.steps import Step
from workflow.loop.actions import Observed, Write
from workflow.loop.state import Call, State
from workflow.loop.task import Task
from workflow.runtime.driving.journal import Journal
from workflow.runtime.resources import PreparedAgent, Resources
from workflow.runtime.runs import Run
from workflow.store.appends import Opening


class HeldTask:
    """Only the driver's own coroutine stages and commits. Whatever runs beside it posts to the inbox."""

    def __init__(self, resources: Resources, prepared: PreparedAgent, run: Run, journal: Journal) -> None:
        self.resources, self.prepared, self.run, self.journal = resources, prepared, run, journal
        self.store = resources.store
        self.now, self.moment = resources.store.clock.now, resources.store.clock.moment
        paused_tools = ChainMap(run.tools_down, resources.breakers.paused_until) if run.many else {}
        self.observed = Observed(prepared.terms, paused_tools)
        if careful := self.store.writer.lookout.careful:
            self.observed.careful = Rewind(*careful)
        self.new_operations: dict[str, Operation] = {}  # as each plan derived it, by id
        self.subject: Task | None = None  # what an undo or a notice is about
        # Attempts, each with its call.
        self.unlaunched: dict[RunningAttempt, Call] = {}  # their start is staged
        self.launched: dict[RunningAttempt, Call] = {}
        self.unrecorded: dict[RunningAttempt, Call] = {}  # their end is staged
        self._inbox: deque[Callable[[], None]] = deque()
        self._woken: asyncio.Future[None] | None = None

    @property
    def state(self) -> State:
        return self.journal.state

    def write(self, write: Write) -> None:
        self.journal.stage(write)
        if write.operation:
            self.observed.operations.pop(write.operation.id, None)

    def stage(self, *steps: Step) -> None:
        self.journal.stage(Write(steps))

    async def commit(self, start: Opening | None = None) -> bool:
        """Store what is staged, and only then launch the attempts that it starts."""
        started = await self.journal.commit(start=start) if start or self.journal.has_staged else True
        self.committed()
        return started

    def committed(self) -> None:
        for attempt in self.unrecorded:
            attempt.leave(recorded=True)
        self.unrecorded.clear()
        for attempt, call in self.unlaunched.items():
            self.launch(attempt, call)
        self.unlaunched.clear()

    def launch(self, attempt: RunningAttempt, call: Call) -> None:
        self.launched[attempt] = call
        with self.journal.observer.attempt(call.call_id, call.operation_id):
            attempt.launch()

    async def commit_news(self) -> None:
        """Like `commit`, but a task that only woke to look around leaves no step."""
        if not self.journal.only_woke:
            await self.commit()

    async def look(self, operation_id: str) -> Operation | None:
        """Reads the operation, and any lookalike that would keep it from starting."""
        await self.commit_news()
        found, lookalike = await self.store.read_async(lambda connection: self._read(connection, operation_id))
        if found and (silent := [each.worker for each in found.open_attempts if each.lapsed_lease]):
            await asyncio.wrap_future(self.store.writer.watch(silent))
            found, lookalike = await self.store.read_async(lambda connection: self._read(connection, operation_id))
        self.observed.operations[operation_id], self.observed.lookalikes[operation_id] = found, lookalike
        if found and found.undo_id:
            await self.look(found.undo_id)  # an earlier reading of the undo would not belong with this version
        if found and found.status is SUCCEEDED and self.state.role is Role.UNDO:  # noqa: SIM102
            if await self.store.read_async(partial(is_shared, operation=found)):
                self.observed.shared.add(operation_id)
        return found

    def _read(self, connection: Any, operation_id: str) -> tuple[Operation | None, Operation | None]:
        found, me = read_operation(connection, operation_id, self.moment()), self.journal.worker
        if found:
            # This process is alive, whatever has become of its lease.
            attempts = (OpenAttempt(*each[:3]) if each.worker == me else each for each in found.open_attempts)
            found = found._replace(open_attempts=tuple(attempts))
        next_up = found or self.new_operations.get(operation_id)
        alike = lookalikes.find(connection, [next_up]) if next_up and next_up.status in (NEW, FAILED) else {}
        return found, read_operation(connection, alike[operation_id], self.moment()) if alike else None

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
