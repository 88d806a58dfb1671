"""`AsyncLedger`: each call is a task with no model turn, which the usual worker drives."""

import asyncio
import re
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Self, TypedDict, Unpack

from workflow.core.clock import Clock
from workflow.core.codes import FINISHED, Role, WaitReason
from workflow.core.defaults import DEFAULT_LEASE_SECONDS
from workflow.core.errors import InputError
from workflow.core.threads import helper_threads
from workflow.database.store import Store
from workflow.database.writer import Probe
from workflow.definition.ledger_agent import HasAgent, LedgerAgent
from workflow.definition.tool import Tool
from workflow.engine.app import app_names
from workflow.engine.direct.arguments import arguments_json
from workflow.engine.direct.open_calls import OpenCalls
from workflow.engine.direct.outcome import blocked_by, result_of
from workflow.engine.direct.wrapping import CallOptions, WrapOptions, Wrapping, check_options
from workflow.engine.operator import operator_over
from workflow.engine.records import Records
from workflow.ledger.policy import Effect
from workflow.loop.direct import input_of
from workflow.loop.state import State
from workflow.loop.task import Task
from workflow.runtime.resources import Resources
from workflow.runtime.runs import Run, check_positive
from workflow.runtime.submission import Submission, submission
from workflow.runtime.worker import Worker
from workflow.store.tasks import TaskRow

DEFAULT_NAME = "ledger"


class LedgerOptions(TypedDict, total=False):
    name: str  # the agent that its calls are stored under
    lifespan: Callable[..., Any] | None
    mask: Iterable[str | re.Pattern[str]]
    on_blocked: Tool | None
    lease: float
    set_up: bool
    clock: Clock
    probe: Probe


class AsyncLedger(HasAgent):
    """Guards tools that another program calls. It runs on the caller's event loop, and needs no model."""

    def __init__(self, tools: Iterable[Tool], database: str | None = None, **options: Unpack[LedgerOptions]) -> None:
        if unknown := options.keys() - LedgerOptions.__annotations__.keys():
            raise InputError(f"There is no option {min(unknown)}. Use: {', '.join(LedgerOptions.__annotations__)}.")
        self.agent = LedgerAgent(
            options.get("name", DEFAULT_NAME),
            tools=tools,
            lifespan=options.get("lifespan"),
            mask=options.get("mask", ()),
            on_blocked=options.get("on_blocked"),
        )
        self.agent.check_tools()
        check_positive(lease=(lease := options.get("lease", DEFAULT_LEASE_SECONDS)))
        self._store = Store(
            database,
            runs_tasks=True,
            set_up=options.get("set_up", True),
            apps=app_names([self.agent]),
            lease_seconds=lease,
            clock=options.get("clock"),
            probe=options.get("probe"),
        )
        agents = {self.agent.name: self.agent}
        self._records = Records(self._store, agents, masked=False)
        self.operator = operator_over(self._records)
        self._worker = Worker(Resources(self._store, agents, None, None))
        self._open_calls = OpenCalls(self._store)
        self._loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        try:
            await self.prepare()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit | asyncio.CancelledError):
            self._store.database.hurry()
        await self.close()

    async def prepare(self) -> None:
        """Check the database and the tools' keys, and enter the lifespan. The first call does this too."""
        self._store.database.check_process()
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise InputError("This ledger belongs to another event loop. Open one in each asyncio.run, or use Ledger.")
        if not self._store.is_open:
            await helper_threads.call(self._store.open)
        await self._worker.resources.prepared(self.agent.name)

    async def close(self) -> None:
        """Let running tools finish and be recorded, and give up the lease."""
        if self._store.database.is_inherited:
            return
        try:
            await self._worker.close()
        finally:
            await helper_threads.call(self.operator.close)

    async def call(self, tool: Tool | str, arguments: Mapping[str, Any], **options: Unpack[CallOptions]) -> Any:
        """Returns the result as JSON, raises the tool's ToolError, or raises Blocked. It is safe to call again."""
        known = self.tool(tool)
        check_options(known, options)
        return await self.call_with_json(known, arguments_json(known, arguments), options)

    def wrap(self, tool: Tool | str, **options: Unpack[WrapOptions]) -> Callable[..., Coroutine[Any, Any, Any]]:
        """An `async def` with the tool's name, docstring and signature, less `ctx`, that goes through `call`."""
        return Wrapping(self.tool(tool), options).awaitable(self.call_with_json)

    def tool(self, tool: Tool | str) -> Tool:
        name = tool if isinstance(tool, str) else getattr(tool, "name", getattr(tool, "__name__", "That"))
        known = self.agent.tools.get(name)
        if known is None or not (isinstance(tool, str) or tool is known):
            raise InputError(
                f"{name} is not among this ledger's tools ({', '.join(self.agent.tools)}). Add it to Ledger([...])."
            )
        return known

    async def call_with_json(self, tool: Tool, arguments: str, options: CallOptions) -> Any:
        new = submission(self.agent, input_of(tool.name, arguments), role=Role.CALL, **options)
        await self.prepare()
        # So that an approval, or an attempt that a crash cut off, is found by the call that it belongs to.
        joins = options.get("id") is None and (tool.policy.effect is not Effect.READ or bool(tool.approval))
        turn = self._open_calls.turn(new.fingerprint) if joins else nullcontext()
        async with self._worker.running(Run(many=False)) as run, turn:
            row = await self._open_calls.find(new.fingerprint) if joins else None
            task = await (self._carry(run, row) if row else self._start(run, new))
            return result_of(await self._past_other_tasks(run, task))

    async def _start(self, run: Run, new: Submission) -> Task:
        created, state = await self._worker.start(run, new.row, new.step)
        if created:
            return await self._at_rest(new.id, state)
        new.check_same(row := await self._row(new.id))
        return await self._carry(run, row)

    async def _past_other_tasks(self, run: Run, task: Task) -> Task:
        """A call with other arguments may have left the operation in doubt, and there may be no worker to settle it."""
        while task.waiting and task.waiting.reason == WaitReason.OPERATION and not run.stopped:
            waited_for = (await self._row(task.id)).operation_id
            before = await helper_threads.call(self._records.operation, waited_for or "")
            if before and before.unsettled:
                owner = await self._carry(run, await self._row(before.task_id))
                after = await helper_threads.call(self._records.operation, before.id)
                if after and after.unsettled and after.task_id == owner.id:
                    raise blocked_by(owner)
            task = await self._carry(run, await self._row(task.id))
        return task

    async def _carry(self, run: Run, row: TaskRow) -> Task:
        state = None
        if row.agent == self.agent.name and not self._worker.is_done_with(row):
            await self._worker.watcher.sweep()
            await self._worker.unblock([row])
            state = await self._worker.carry(run, row.id)
        return await self._at_rest(row.id, state)

    async def _at_rest(self, task_id: str, state: State | None) -> Task:
        if state and state.status in FINISHED:
            return Task.of(state)
        return await helper_threads.call(self.operator.get, task_id)

    async def _row(self, task_id: str) -> TaskRow:
        return (await helper_threads.call(self._records.rows, [task_id]))[0]
