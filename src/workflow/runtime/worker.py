"""Claims tasks and drives them: one by id, many by id, or whatever is due."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from workflow.common.codes import FINISHED, SET_ASIDE, Status, WaitReason
from workflow.common.collector import collect_less_often
from workflow.common.defaults import DEFAULT_CONCURRENCY
from workflow.common.text import Json
from workflow.common.threads import helper_threads
from workflow.database.listener import listening
from workflow.features.batch_api.poller import Courier, StandingRounds
from workflow.log.steps import Submitted
from workflow.loop.state import State
from workflow.runtime.driving.driver import Driver
from workflow.runtime.driving.journal import Lost
from workflow.runtime.jobs.spool import IdSpool
from workflow.runtime.jobs.waiting import sort_out, until_some_move
from workflow.runtime.limits.fairness import FairClaims
from workflow.runtime.resources import Resources
from workflow.runtime.runs import ASKED_TO_STOP, RETRY_OUTAGE_SECONDS, Run, Stop
from workflow.runtime.unblocking import Unblocker
from workflow.runtime.watcher import Watcher
from workflow.store import claims, family
from workflow.store.appends import Release
from workflow.store.batching import lanes
from workflow.store.batching.lanes import HeldBack, Lane
from workflow.store.claims import Claim
from workflow.store.tasks import Log, TaskRow

T = TypeVar("T")

# Tasks of one run that wait on timers, holding no slot. Past this the run takes in no more, so memory stays flat.
MAX_PARKED = 5000
_POLL_SECONDS = 0.5
_FULL_BATCH_SECONDS = 0.1


class Carried(NamedTuple):
    """A task that this run has stopped driving."""

    task_id: str
    state: State | None  # None unless it was this run that finished or blocked it
    # A task that hangs on an operation is reported again, as final, when the rest of the run is over.
    final: bool = True


class Worker:
    def __init__(self, resources: Resources) -> None:
        self.resources, self.store = resources, resources.store
        self.watcher = Watcher(self.store)
        resources.on_woken = self.watcher.hear_of
        self.stopping = False
        self._courier = Courier(resources)
        self._starts_tasks = any(agent.starts_tasks for agent in resources.agents.values())
        self._runs: set[Run] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._restore_collector = collect_less_often()

    @asynccontextmanager
    async def running(self, run: Run) -> AsyncIterator[Run]:
        """Leaving early, by cancellation or an error, stops the run. Its tools still finish and are recorded."""
        self._runs.add(run)
        run.agents = run.agents or set(self.resources.agents)
        if self.stopping:
            run.stop(ASKED_TO_STOP)
        try:
            if run.many:
                tools = (tool for agent in self.resources.agents.values() for tool in agent.tools.values())
                await self.resources.breakers.recall(self.store, tools)
            yield run
        except BaseException as error:
            run.stop(ASKED_TO_STOP)
            if isinstance(error, LookupError):  # a task that was there is gone
                await self.watcher.refuse_if_rewound()
            raise
        finally:
            self._runs.discard(run)

    async def unblock(self, rows: Sequence[TaskRow]) -> None:
        """Queue those of these tasks that are blocked, and can now go on."""
        if any(row.status == Status.BLOCKED for row in rows):
            await helper_threads.call(Unblocker(self.store, self.resources.agents).queue, rows)

    def stop(self) -> None:
        self.stopping = True
        for run in list(self._runs):
            run.stop(ASKED_TO_STOP)

    async def close(self) -> None:
        self.stop()
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._restore_collector()
        await self.watcher.close()
        await self.resources.close()

    async def start(self, run: Run, row: Json, submitted: Submitted) -> tuple[bool, State | None]:
        """Store a new task and carry it. Returns whether its id was free, and its state as `carry` does."""
        driver = Driver.of_new_task(self.resources, await self.resources.prepared(row["agent"]), run, row, submitted)
        release = await asyncio.shield(self._spawn(self._drive(driver)))
        if driver.token is None:
            return False, None
        await self._carry_started(run, driver.task_id, asyncio.Semaphore(DEFAULT_CONCURRENCY))
        if _ends_carrying(release):
            return True, driver.state
        if _awaits_job(release):
            due = await self._until_some_move(run, IdSpool(driver.task_id))
        else:
            due = await self.watcher.until_due(driver.task_id, run, release.due_at if release else None)
        return True, await self.carry(run, driver.task_id) if due else None

    async def carry(self, run: Run, task_id: str) -> State | None:
        """Drive a task, through its timers and through other workers' turns, until it comes to rest.

        Returns its state if this run finished it.
        """
        return await self._carry_to_rest(run, task_id, asyncio.Semaphore(DEFAULT_CONCURRENCY))

    async def _carry_to_rest(self, run: Run, task_id: str, slots: asyncio.Semaphore) -> State | None:
        """It shares `slots` with the tasks that it starts."""
        while True:
            await slots.acquire()
            carried = await asyncio.shield(self._spawn(self._carry(run, task_id, slots)))
            if carried.final or carried.state or not await self._until_some_move(run, IdSpool(task_id)):
                return carried.state

    async def carry_all(self, run: Run, ids: AsyncIterable[str], concurrency: int) -> AsyncGenerator[Carried]:
        """Carry each task, `concurrency` at a time. Ids that a stopped run did not reach are not reported."""
        hanging, spare, again = IdSpool(), IdSpool(), IdSpool()
        try:
            while True:
                async with aclosing(self._carry_each(run, ids, concurrency)) as results:
                    async for carried in results:
                        if not carried.final:
                            hanging.append(carried.task_id)
                        yield carried
                # A later task of this run may have settled the operation that an earlier one hangs on.
                if run.stopped or not await self._until_some_move(run, hanging):
                    break
                again.clear()
                await sort_out(self.store, hanging, in_jobs=spare, others=again)
                hanging.clear()
                ids, hanging, spare = _each(again), spare, hanging
            for task_id in hanging:
                yield Carried(task_id, None)
        finally:
            for spool in (hanging, spare, again):
                spool.clear()
        await asyncio.shield(self._spawn(self._courier.tidy(run)))
        if run.held_back:
            run.stop(run.held_back)

    async def work(
        self,
        run: Run,
        agents: Sequence[str],
        concurrency: int,
        on_end: Callable[[State], Awaitable[None]],
        *,
        until_idle: bool,
    ) -> None:
        """Claim whatever is due, until the run stops or, with `until_idle`, nothing is queued, running or timed."""
        store, active, changed = self.store, set[asyncio.Task[None]](), asyncio.Event()
        failures: list[BaseException] = []

        async def drive(log: Log) -> None:
            driver = await self._driver(run, log)
            if _ends_carrying(await self._drive(driver)):
                await on_end(driver.state)

        def ended(task: "asyncio.Task[None]") -> None:
            active.discard(task)
            changed.set()
            if not task.cancelled() and (error := task.exception()):
                failures.append(error)

        def take(logs: list[Log]) -> None:
            for log in logs:
                active.add(task := self._spawn(drive(log)))
                task.add_done_callback(ended)

        async def claim(open_lanes: list[Lane], limit: int) -> None:
            take(await fairly.claim(open_lanes, limit))

        async def claim_lifted(limit: int) -> None:
            take(await helper_threads.call(unblocker.claim, limit))

        unblocker, fairly = Unblocker(store, self.resources.agents), FairClaims(store)
        run.polls = True
        rounds = StandingRounds(self._courier, run, self._spawn, ended)
        run.on_stop.add(changed.set)
        swept_at = float("-inf")
        with listening(store.database, partial(_from_thread, asyncio.get_running_loop(), changed.set)):
            while not (run.stopped or failures):
                changed.clear()
                if time.monotonic() - swept_at >= _POLL_SECONDS:
                    swept_at = time.monotonic()
                    await self.watcher.sweep()
                if unblocker.has_more and len(active) < concurrency:
                    await asyncio.shield(self._spawn(claim_lifted(concurrency - len(active))))
                pause = 0.01 if unblocker.is_part_way else _POLL_SECONDS
                if (free := concurrency - len(active)) > 0:
                    due, busy, has_jobs = await store.read_async(lambda connection: lanes.outlook(connection, agents))
                    is_idle = not (active or any(lane.ready_at <= store.clock.now() for lane in due))
                    busy |= rounds.keep_up(has_jobs=has_jobs, is_idle=is_idle)
                    if not (run.standing or busy or active or unblocker.is_part_way):
                        if until_idle and not due:
                            break
                        if run.held_back and await self._has_set_the_rest_aside(run, due):
                            run.stop(run.held_back)
                            break
                    if open_lanes := [lane for lane in due if not lane.is_full]:
                        pause = min(pause, store.clock.seconds_until(min(lane.ready_at for lane in open_lanes)))
                        if not pause:
                            await asyncio.shield(self._spawn(claim(open_lanes, free)))
                            pause = 0.01  # another worker may have the due rows locked
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await changed.wait()
        if failures:
            run.stop(ASKED_TO_STOP)
        active.update([rounds.under_way] if rounds.under_way and not rounds.under_way.done() else [])
        while active:
            await asyncio.wait(active)
        if failures:
            raise failures[0]
        if run.held_up_at is not None:
            now = store.clock.now()
            await store.write_async(lambda connection: claims.put_back(connection, agents, now))

    async def _has_set_the_rest_aside(self, run: Run, open_lanes: list[Lane]) -> bool:
        if run.held_up_at is None:
            return False
        due_from = run.held_up_at + RETRY_OUTAGE_SECONDS
        agents, batches = {lane.agent for lane in open_lanes}, {lane.batch.name for lane in open_lanes if lane.batch}
        return await self.store.read_async(lambda db: claims.all_set_aside(db, agents, batches, due_from))

    async def _carry_each(self, run: Run, ids: AsyncIterable[str], concurrency: int) -> AsyncGenerator[Carried]:
        slots, window = asyncio.Semaphore(concurrency), asyncio.Semaphore(concurrency + MAX_PARKED)
        ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
        unreported = 1  # the feeder

        async def feed() -> None:
            nonlocal unreported
            async for task_id in ids:
                await window.acquire()
                await slots.acquire()
                if run.stopped:
                    slots.release()
                    return
                unreported += 1
                self._spawn(self._carry(run, task_id, slots)).add_done_callback(ended.put_nowait)

        feeder = asyncio.create_task(feed())
        feeder.add_done_callback(ended.put_nowait)
        try:
            while unreported:
                task = await ended.get()
                unreported -= 1
                carried = task.result()
                if task is not feeder:
                    window.release()
                    yield carried
        finally:
            feeder.cancel()

    async def _carry(self, run: Run, task_id: str, slots: asyncio.Semaphore) -> Carried:
        """Starts with one of `slots` in hand."""
        while True:
            release = driver = None
            try:
                log = await self._claim(run, task_id)
                if isinstance(log, HeldBack):
                    return Carried(task_id, None)
                if log:
                    driver = await self._driver(run, log)
                    release = await self._drive(driver)
            finally:
                slots.release()
            await self._carry_started(run, task_id, slots)
            if release and driver and _ends_carrying(release):
                return Carried(task_id, driver.state, final=release.operation_id is None)
            if release and release.status is Status.QUEUED and release.code in SET_ASIDE.values():
                return Carried(task_id, None)
            if _awaits_job(release):
                return Carried(task_id, None, final=False)
            driver = log = None  # a parked task keeps nothing in memory
            if not await self.watcher.until_due(task_id, run, release.due_at if release else None):
                return Carried(task_id, None, final=bool(run.stopped))
            await slots.acquire()

    def is_done_with(self, row: TaskRow) -> bool:
        """A task that is over may have left an undo or a notice to run."""
        agent = self.resources.agents.get(row.agent)
        return row.is_over and not (agent and agent.starts_tasks)

    async def _carry_started(self, run: Run, task_id: str, slots: asyncio.Semaphore) -> None:
        """Carry the tasks that this one started, side by side, until each is at rest."""
        agents = self.resources.agents
        if not self._starts_tasks or run.stopped:
            return
        rows = await self.store.read_async(partial(family.started_by, task_id=task_id, unfinished=True))
        await self.unblock(rows)
        carrying = [self._spawn(self._carry_to_rest(run, row.id, slots)) for row in rows if row.agent in agents]
        await asyncio.gather(*map(asyncio.shield, carrying))

    async def _claim(self, run: Run, task_id: str) -> Log | HeldBack | None:
        """Waits while the task's batch has as many running as it may."""
        writer, clock = self.store.writer, self.store.clock
        while not run.stopped:
            found = await writer.submit_async(lanes.claim_within_limits, Claim(task_id, writer.id, clock.now()))
            if not isinstance(found, HeldBack):
                return found
            if found.why:
                run.pass_over(found.batch, Stop(*found.why))
                return found
            await asyncio.sleep(_FULL_BATCH_SECONDS)
        return None

    async def _until_some_move(self, run: Run, ids: IdSpool) -> bool:
        return await until_some_move(self.store, self._courier, run, ids, self._spawn)

    async def _driver(self, run: Run, log: Log) -> Driver:
        return Driver.of_claim(self.resources, await self.resources.prepared(log.row.agent), run, log)

    async def _drive(self, driver: Driver) -> Release | None:
        """None if the task was lost."""
        self.watcher.start()
        self.watcher.drivers.add(driver)
        try:
            return await driver.drive()
        except Lost:
            return None
        finally:
            self.watcher.drivers.discard(driver)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Drivers are never cancelled with their caller: one may be between a tool's effect and its record."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        # Taking the exception also silences it: when many drivers meet one fault, their run reports it once.
        if task.cancelled() or task.exception():
            self.watcher.give_back_strays()


def _awaits_job(release: Release | None) -> bool:
    return release is not None and release.code == WaitReason.JOB and release.due_at is None


def _ends_carrying(release: Release | None) -> bool:
    return (
        release is not None
        and release.due_at is None
        and (release.status in FINISHED or release.status is Status.BLOCKED)
    )


def _from_thread(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # the loop has closed, so nobody wants the hint
        loop.call_soon_threadsafe(callback)


async def _each(ids: IdSpool) -> AsyncIterator[str]:
    for task_id in ids:
        yield task_id
