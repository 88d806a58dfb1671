"""A rehearsal: runs rows with the real model and read tools, and with nothing that could have a side effect."""

import copy
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from workflow.common.codes import CallError
from workflow.common.defaults import DEFAULT_CONCURRENCY
from workflow.common.errors import ToolError
from workflow.common.paging import in_pages
from workflow.common.text import loads
from workflow.common.threads import call_hook, helper_threads
from workflow.database import schema
from workflow.database.store import Store
from workflow.definition.agent import Agent
from workflow.definition.context import ToolContext
from workflow.definition.tool import Tool
from workflow.features.aliases.lookups import Preview, preview_call
from workflow.features.batches.batch_file import BatchFile, store_new_tasks
from workflow.features.batches.named_batches import BatchSettings
from workflow.features.batches.results.records import RowResult
from workflow.features.batches.rows import Row
from workflow.features.batches.running import open_batch, preview
from workflow.features.batches.summary import BatchSummary, Rehearsal, RehearsedCall
from workflow.features.caps.rehearsing import RehearsedCaps
from workflow.features.inherited.operations import made_before
from workflow.features.masking.masker import masker_for
from workflow.features.undo.storage import present_operation
from workflow.ledger import envelope, lookalikes
from workflow.ledger.context_reads import context_read_for
from workflow.ledger.identity import Identity
from workflow.ledger.operation import FAILED, SUCCEEDED, Operation
from workflow.ledger.policy import Effect
from workflow.ledger.storage import read_operation
from workflow.log.steps import FunctionCallOutput, OutputStatus
from workflow.loop.task import Task
from workflow.responses.hosted_writes import confined
from workflow.runtime.resources import Rates, Resources
from workflow.runtime.runs import Run
from workflow.runtime.scheduler import Scheduler
from workflow.runtime.scopes import run_each
from workflow.runtime.seams import Features
from workflow.store import registry, tasks
from workflow.store.first_calls import read_context, read_first_call
from workflow.store.new_tasks import NewTask

# What the model is given in place of a side effect's result.
_REHEARSED_RESULT = {"rehearsal": "Nothing was done. Carry on as if this call had succeeded."}


class HarmlessAgent:
    """A copy of an agent whose writing tools only note what a real run would do.

    Its `agent` runs on a log of its own. The `real` log, if there is one, is only read.
    """

    def __init__(self, agent: Agent, real: Store | None) -> None:
        self._real = real
        self._salts = real.read(registry.read_salts) if real else {}
        self._caps = RehearsedCaps(real)
        self._would: dict[tuple[str, str], str] = {}
        self._redone: set[str] = set()  # the operations of the rows that are redone
        self.agent = copy.copy(agent)
        self.agent.tools = MappingProxyType({name: self._harmless(tool) for name, tool in agent.tools.items()})
        self.agent.delivery = agent.delivery if agent.delivery == "stream" else "plain"  # nothing outlasts the process
        self.agent.on_blocked = self.agent.on_finished = None
        # Nobody gives the approval, so no MCP server acts.
        self.agent.hosted_tools = tuple(map(confined, agent.hosted_tools))

    def expect(self, new: NewTask) -> NewTask:
        """Take note of a task that is about to be rehearsed."""
        self._redone.update(made_before(new.step.value()))
        return new

    def calls(self, row_id: str, task: Task) -> Iterator[RehearsedCall]:
        """What a real run would do about each call that has a side effect."""
        for call in task.state.calls.values():
            output = call.output if isinstance(call.output, FunctionCallOutput) else None
            would = self._would.get((task.id, call.call_id))
            if call.hosted:
                would = "call_server"
            elif would is None and output and call.operation_id:
                would = "replay" if output.status is OutputStatus.REPLAYED else "refuse"
            elif task.blocked and task.blocked.earlier and task.blocked.call_id == call.call_id:
                would = f"block_as_{task.blocked.reason}"
            if would:
                yield RehearsedCall(row_id, call.tool, call.step.value(), would)

    def _harmless(self, tool: Tool) -> Tool:
        if tool.policy.effect is Effect.READ:
            return tool
        stub = copy.copy(tool)
        stub.function, stub.takes_context, stub.is_async = partial(self._rehearse_call, tool), True, True
        stub.policy = tool.policy._replace(timeout=2 * tool.hook_seconds)
        if tool.policy.effect is not Effect.SET:
            stub.policy = stub.policy._replace(effect=Effect.WRITE, window=None)
        stub.approval, stub.reconcile, stub.caps = False, None, ()
        stub.concurrency = stub.calls_per_minute = None  # it reaches no service
        stub.child = stub.undo = stub.undoes = None
        return stub

    async def _rehearse_call(self, tool: Tool, ctx: ToolContext, /, **arguments: Any) -> Any:
        """Note what a real run would do about the call, and return what the model is to be told."""
        call, (own, carried) = (ctx.task_id, ctx.call_id), await self._operation(tool, ctx, arguments)
        # In a redo, the call may have been given an earlier task's operation.
        stored = await self._stored(ctx.operation_id or "") or await self._stored(own.id)
        if carried.operation_id and (stored is None or stored.status is FAILED):
            stored = await self._real_operation(carried.operation_id)
        if self._real and stored and stored.status is SUCCEEDED and tool.policy.effect is not Effect.SET:
            first = await self._real.read_async(partial(read_first_call, operation=stored))
            differs = first.arguments and not tool.identifier.same_arguments(arguments, first.arguments)
            salt = None if tool.scope else self._salts.get(tool.operation)
            is_unsure = tool.identifier.has_arguments_of(stored, arguments, salt, first.arguments) is None
            if is_unsure or (tool.on_repeat == "ask" and (differs or stored.id not in self._redone)):
                self._would[call] = "block_as_repeat"
                return _REHEARSED_RESULT
            if differs:
                self._would[call] = "refuse"
                raise ToolError(CallError.OPERATION_CONFLICT, "This was already carried out with other arguments.")
            self._would[call] = "replay"
            read = None if tool.authorize else context_read_for(stored, may_read=tool.may_read_context)
            if read:
                theirs = await self._real.read_async(partial(read_context, task_id=read.task_id))
                if not read.agrees(theirs, ctx.context):
                    return loads(envelope.WITHHELD)
            return loads(stored.data) if stored.data else _REHEARSED_RESULT
        if stored and stored.unsettled:
            self._would[call] = "wait"
        elif carried.held_as:
            self._would[call] = f"block_as_{carried.held_as}"
        elif not tool.exact_key and await self._has_lookalike(own):
            self._would[call] = "block_as_lookalike"
        else:
            if tool.caps:
                self._would[call] = "refuse"
                await helper_threads.call(self._caps.spend, tool, ctx.tenant, arguments)
            self._would[call] = "ask_approval" if await _needs_approval(tool, ctx, arguments) else "run"
        return _REHEARSED_RESULT

    async def _operation(self, tool: Tool, ctx: ToolContext, arguments: dict[str, Any]) -> tuple[Operation, Preview]:
        """The call's operation as the real log would name it, under its own salt, and what its aliases there say."""
        key = tool.key_function and await call_hook(tool.hook_seconds, tool.key_function, ctx, **arguments)

        def identify(keyed: Tool) -> Identity:
            salt = None if keyed.scope else self._salts.get(tool.operation)
            return keyed.identifier.identify(
                arguments, tenant=ctx.tenant, task_id=ctx.task_id, call_id=ctx.call_id, salt=salt, key=key
            )

        named, carried = identify(tool), Preview()
        if real := self._real:
            carried = await real.read_async(
                lambda db: preview_call(db, self.agent.name, tool, identify, real.clock.moment())
            )
        return Operation(named.operation_id, ctx.tenant, tool.operation, named.likeness), carried

    async def _stored(self, id: str) -> Operation | None:
        if (real := self._real) is None:
            return None
        return await real.read_async(lambda connection: present_operation(connection, id, real.clock.moment()))

    async def _real_operation(self, id: str) -> Operation | None:
        if (real := self._real) is None:
            return None
        return await real.read_async(partial(read_operation, operation_id=id, now=real.clock.moment()))

    async def _has_lookalike(self, operation: Operation) -> bool:
        return bool(self._real and await self._real.read_async(partial(lookalikes.find, operations=[operation])))


async def _needs_approval(tool: Tool, ctx: ToolContext, arguments: dict[str, Any]) -> bool:
    if isinstance(tool.approval, bool):
        return tool.approval
    try:
        return await call_hook(tool.hook_seconds, tool.approval, ctx, **arguments) is not False
    except Exception:  # as in a real run: when the rule cannot say, a person does
        return True


async def rehearse(
    store: Store, features: Features, rates: Rates, file: BatchFile, run: Run, settings: BatchSettings
) -> BatchSummary:
    """Run the file's next rows on a temporary log, write the output, and return what a real run would do.

    `store` is the real log. It is not written to, and is not created if it is not there.
    """
    summary = await helper_threads.call(preview, store, file, settings)
    real = store if store.is_open else None
    with tempfile.TemporaryDirectory(prefix="workflow-rehearsal-") as folder:
        url = f"sqlite:///{Path(folder, 'rehearsal.db')}"
        with closing(Store(url, store.guard, runs_tasks=True, clock=store.clock)) as scratch:
            await helper_threads.call(schema.upgrade, scratch.database)
            await helper_threads.call(scratch.open)
            harmless = await helper_threads.call(HarmlessAgent, file.agent, real)
            scheduler = Scheduler(Resources(scratch, features, {file.agent.name: harmless.agent}, rates))
            try:
                # Its limits hold as in a real run, but count from nothing.
                file.batch = run.lane = settings.name
                await open_batch(scheduler.resources, file, replace(settings, delivery=None))
                await _run_rows(scheduler, real, harmless, file, run, settings.concurrency or DEFAULT_CONCURRENCY)
            finally:
                await scheduler.close()
            summary.tokens, summary.stop, summary.first_inputs = run.tokens, run.stopped, {}
            summary.rehearsal = Rehearsal(file.plan.chosen, file.plan.pending)
            results = _results(real, scratch, file, harmless, summary.rehearsal)
            await helper_threads.call(file.write, results)
            await helper_threads.call(deque, results, 0)  # with no output, nothing has read them yet
    return summary


async def _run_rows(
    scheduler: Scheduler, real: Store | None, harmless: HarmlessAgent, file: BatchFile, run: Run, concurrency: int
) -> None:
    scratch, pages = scheduler.resources.store, _pages(real, file)

    def submit_page() -> list[str]:
        me, now = scratch.writer.id, scratch.clock.now()
        submissions = map(harmless.expect, file.submissions(real, next(pages, [])))
        appends = [new.queued(me, now, masker_for(new)) for new in submissions]
        scratch.write(partial(store_new_tasks, appends=appends)).result()
        return [append.task_id for append in appends]

    async def ids() -> AsyncIterator[str]:
        while page := await helper_threads.call(submit_page):
            for id in page:
                yield id

    if file.plan.chosen:
        await scheduler.resources.prepared(file.agent.name)
    async with scheduler.running(run), aclosing(run_each(scheduler, run, ids(), concurrency)) as results:
        async for _ in results:
            pass


def _pages(real: Store | None, file: BatchFile) -> Iterator[list[Row]]:
    """The rows that a real run would work on. One that was begun is rehearsed from its start."""
    due = (each.row for each in file.within_reach(real) if each.row.planned or each.is_due)
    return in_pages(due, tasks.PAGE)


def _results(
    real: Store | None, scratch: Store, file: BatchFile, harmless: HarmlessAgent, found: Rehearsal
) -> Iterator[RowResult]:
    for page in _pages(real, file):
        rows = {row.planned or row.id: row for row in page}
        stored = scratch.read(partial(tasks.read_rows, ids=list(rows)))
        for task in file.tasks_shown(scratch, [stored[id] for id in rows if id in stored]):
            row = rows[task.id]
            calls = list(harmless.calls(row.id, task))
            found.count(row.id, task, calls)
            yield replace(file.result(row, task), rehearsed=calls)
