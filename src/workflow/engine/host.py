"""What an engine and a ledger both stand on: a log, a worker, and the one event loop that may use them."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import TypedDict

from workflow.common.clock import Clock
from workflow.common.codes import FINISHED, WaitReason
from workflow.common.defaults import DEFAULT_LEASE_SECONDS
from workflow.common.errors import InputError
from workflow.common.threads import helper_threads
from workflow.database.store import Store
from workflow.database.writer import Probe
from workflow.definition.agent import Agent
from workflow.engine.app import App, app_names
from workflow.engine.operator import operator_over
from workflow.engine.records import Records
from workflow.features.threads import threads
from workflow.loop.state import State
from workflow.loop.task import Task
from workflow.runtime.resources import Resources
from workflow.runtime.runs import Run, check_positive
from workflow.runtime.submission import Submission
from workflow.runtime.worker import Worker
from workflow.store.appends import Appended, append_all
from workflow.store.tasks import TaskRow


class EngineOptions(TypedDict, total=False):
    lease: float  # seconds
    requests_per_minute: float | None
    tokens_per_minute: float | None
    masked: bool  # hide sensitive values in the tasks returned; answers are then plain JSON
    set_up: bool  # create the log in an empty database whose URL was given; True by default
    clock: Clock
    probe: Probe  # for the crash harness


class Host:
    def __init__(self, agents: Mapping[str, Agent], database: str | None, options: EngineOptions, *, face: str) -> None:
        """`face` is the blocking class that a caller on the wrong event loop is pointed to."""
        lease = options.get("lease", DEFAULT_LEASE_SECONDS)
        self.rates = options.get("requests_per_minute"), options.get("tokens_per_minute")
        check_positive(lease=lease, requests_per_minute=self.rates[0], tokens_per_minute=self.rates[1])
        self.agents, self._face = agents, face
        self.store = Store(
            database,
            runs_tasks=True,
            set_up=options.get("set_up", True),
            apps=app_names(agents.values()),
            lease_seconds=lease,
            clock=options.get("clock"),
            probe=options.get("probe"),
        )
        self.records = Records(self.store, agents, masked=options.get("masked", False))
        self.operator, self.app = operator_over(self.records), App(self.records)
        self.worker = Worker(Resources(self.store, agents, *self.rates))
        self._loop: asyncio.AbstractEventLoop | None = None

    async def open(self) -> None:
        self.store.database.check_process()
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise InputError(
                f"This {self._face.lower()} belongs to another event loop. "
                f"Open one in each asyncio.run, or use {self._face}."
            )
        if not self.store.is_open:
            await helper_threads.call(self.store.open)

    async def prepare(self) -> None:
        await self.open()
        for name in self.agents:
            await self.worker.resources.prepared(name)

    def enqueue(self, new: Submission) -> "asyncio.Future[Appended]":
        writer, now = self.store.writer, self.store.clock.moment()
        queued = new.queued(writer.id, now.at)
        if new.step.thread is None:
            return writer.submit_async(append_all, queued)
        thread = threads.ThreadKey(new.step.thread, new.step.tenant)
        return writer.submit_async(threads.join_all, threads.Arrival(thread, queued, now))

    async def run(self, run: Run, new: Submission) -> Task:
        async with self.worker.running(run):
            if new.step.not_before is None and new.row["parent_id"] is None and new.step.thread is None:
                created, state = await self.worker.start(run, new.row, new.step)
                if created:
                    return await self.result(new.id, state)
            else:
                # A follow-up's history is its parent's log, which a claim reads. A later task must wait for its claim.
                await self.worker.resources.prepared(new.row["agent"])
                await self.enqueue(new)
            row = await self.row(new.id)
            new.check_same(row)
            return await self.result(new.id, await self._carry(run, row))

    async def wait(self, row: TaskRow) -> Task:
        async with self.worker.running(Run(many=False)) as run:
            return await self.result(row.id, await self._carry(run, row))

    async def _carry_earlier(self, run: Run, row: TaskRow) -> TaskRow:
        """Carry the tasks before this one in its thread, until it is let in or one of them needs a person."""
        carried = None
        while row.thread is not None and row.code == WaitReason.THREAD and not run.stopped:
            thread = threads.ThreadKey(row.thread, row.tenant)
            earlier = await self.store.read_async(partial(threads.current, thread=thread))
            if earlier is None or earlier.id in (carried, row.id):
                return await self.row(row.id)
            async with self.worker.running(Run(many=False)) as unheard:  # its events are not this task's
                await self._carry(unheard, earlier)
            carried, row = earlier.id, await self.row(row.id)
        return row

    async def _carry(self, run: Run, row: TaskRow) -> State | None:
        row = await self._carry_earlier(run, row)
        if self.worker.is_done_with(row):
            return None
        if row.agent not in self.agents:
            await self.worker.watcher.until_due(row.id, run, claim=False)
            return None
        await self.worker.resources.prepared(row.agent)
        await self.worker.unblock([row])
        return await self.worker.carry(run, row.id)

    async def row(self, id: str) -> TaskRow:
        return (await helper_threads.call(self.records.rows, [id]))[0]

    async def result(self, id: str, state: State | None) -> Task:
        """A finished task's state is final, so it need not be read again."""
        if state is None or state.status not in FINISHED or self.records.masked:
            return await helper_threads.call(self.operator.get, id)
        return self.records.task(state)
