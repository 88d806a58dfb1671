"""One attempt of a tool, from its committed start to its end.

Its end is recorded exactly one way: by its driver, or, if the driver has moved on, as a late result.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Event, Lock
from typing import Any

from workflow.core.codes import AttemptOutcome
from workflow.core.errors import DatabaseError, ToolError
from workflow.core.usercode import threads, trace_of
from workflow.definition.context import ToolContext
from workflow.definition.tool import Tool
from workflow.ledger.operation import BY_TOOL, Operation
from workflow.ledger.policy import Effect
from workflow.ledger.results import finished_result_json
from workflow.ledger.storage import Late, record_late
from workflow.log.masking import Masker
from workflow.loop.outcomes import Result
from workflow.runtime.resources import Resources

logger = logging.getLogger("workflow")

_STORE_AGAIN_SECONDS = 2.0


class RunningAttempt:
    def __init__(
        self,
        resources: Resources,
        tool: Tool,
        context: ToolContext,
        arguments: dict[str, Any],
        operation: Operation | None,
        masker: Masker,
        on_end: Callable[["RunningAttempt"], None],
    ) -> None:
        """`on_end` is called once, on the event loop, when `reported` is set."""
        self.tool, self.context, self.operation = tool, context, operation
        self._started = operation  # as this attempt's start left it
        self.reported: Result | None = None  # the tool's own result, or its timeout
        self.done = Event()  # set once a late end is recorded
        self.closing = Event()  # set when the engine closes
        self._resources, self._store = resources, resources.store
        self._arguments, self._masker, self._on_end = arguments, masker, on_end
        self.is_transactional = operation is not None and operation.effect is Effect.TRANSACTIONAL
        self._transaction = self._store.tool_transaction() if self.is_transactional else None
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None
        self._lock = Lock()
        self._result: Result | None = None
        self._owes_late_record = False

    def launch(self) -> None:
        self._timer = self._loop.call_later(self.context.deadline - self._store.clock.now(), self._time_out)
        if self.tool.is_async:
            self._task = self._loop.create_task(self._run_async())
        else:
            threads.start(self._run_blocking)

    def never_launch(self) -> None:
        self._report(Result(AttemptOutcome.NOT_ENTERED))

    def abandon(self) -> None:
        """Its start may have been stored although the commit failed, and would then say that it is running."""
        self._result = Result(AttemptOutcome.NOT_ENTERED)
        self.leave(recorded=False)

    def leave(self, *, recorded: bool) -> None:
        """The driver is done with this attempt. `recorded` says whether it committed `reported`."""
        if self.operation is None or self.is_transactional or (recorded and self.reported is self._result):
            return
        self._store.retain()
        self._resources.stragglers.add(self)
        with self._lock:
            self._owes_late_record, result = True, self._result
        if result is not None:
            self._record_late(result)

    def _run_blocking(self) -> None:
        try:
            if self._transaction:
                timeout = self.context.deadline - self._store.clock.now()
                result = self._transaction.run(timeout, self._transact)
                self._probe("after the tool's commit")
            else:
                result = self._call(self.context)
        except BaseException as error:
            result = _raised(error)
        self._ended(result)

    def _transact(self, connection: Any) -> tuple[Result, Operation | None]:
        result = self._call(replace(self.context, connection=connection))
        if result.outcome is not AttemptOutcome.OK or self.operation is None:
            return result, None
        now, masked = self._store.clock.now(), self._masked(result)
        return result, self.operation.succeeded(now, BY_TOOL, result=result.data, masked_result=masked)

    def _call(self, context: ToolContext) -> Result:
        if not self._may_enter():
            return Result(AttemptOutcome.NOT_ENTERED)
        try:
            value = self._enter(context)
        except ToolError as error:
            return _raised(error)
        return self._returned(value)

    async def _run_async(self) -> None:
        try:
            result = (
                self._returned(await self._enter(self.context))
                if self._may_enter()
                else Result(AttemptOutcome.NOT_ENTERED)
            )
        except BaseException as error:
            result = _raised(error)
        self._ended(result)

    def _may_enter(self) -> bool:
        self._probe("before the tool")
        # Past the deadline, someone may already have been told that this attempt did nothing.
        return self._store.clock.now() < self.context.deadline

    def _enter(self, context: ToolContext) -> Any:
        function = self.tool.function
        return function(context, **self._arguments) if self.tool.takes_context else function(**self._arguments)

    def _returned(self, value: object) -> Result:
        self._probe("after the tool")
        data, trace = finished_result_json(value)
        return Result(AttemptOutcome.OK, data, trace=trace)

    def _probe(self, point: str) -> None:
        if self._store.probe:
            self._store.probe(f"{point} {self.tool.name}")

    def _ended(self, result: Result) -> None:
        with self._lock:
            self._result, late = result, self._owes_late_record
        if late:
            self._record_late(result)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._report, result)

    def _time_out(self) -> None:
        self._report(self._result or Result(AttemptOutcome.TIMEOUT))
        # A side effect runs on. Cancelled, it would look ended while its request, or a thread that it awaits, goes on.
        if self._task and self.operation is None:
            self._task.cancel()
        if self._transaction:
            threads.start(self._transaction.revoke)

    def _report(self, result: Result) -> None:
        if self.reported is None:
            self.reported = result
            if self._timer:
                self._timer.cancel()
            self._on_end(self)

    def _masked(self, result: Result) -> str | None:
        return self._masker.result(self.tool.name, result.data) if self._masker and result.data else None

    def _record_late(self, result: Result) -> None:
        context, started, now = self.context, self._started, self._store.clock.now()
        if started is None:
            raise RuntimeError("A read has no late end")
        where = (started.id, context.task_id, context.call_id, context.attempt, started.threads.split()[-1])
        late = Late(*where, now, now + started.quiet_at - context.deadline, result.data, self._masked(result))
        write = partial(self._store.write, partial(record_late, late=late))
        # Queued at once, so that it is stored before this process can start the operation again.
        threads.start(partial(self._await_late_record, write(), write))

    def _await_late_record(self, stored: Future[None], write: Callable[[], Future[None]]) -> None:
        # Until it is stored, the attempt counts as running for as long as this process lives.
        while isinstance(stored.exception(), DatabaseError) and not self.closing.wait(_STORE_AGAIN_SECONDS):
            stored = write()
        if error := stored.exception():
            logger.error("The late end of operation %s could not be stored: %s", self.context.operation_id, error)
        self._resources.stragglers.discard(self)
        self._store.release()
        self.done.set()


def _raised(error: BaseException) -> Result:
    if isinstance(error, ToolError):
        return Result(AttemptOutcome.ERROR, error=error)
    return Result(AttemptOutcome.EXCEPTION, trace=trace_of(error))
