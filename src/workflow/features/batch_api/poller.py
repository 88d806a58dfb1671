"""Carries jobs to and from the provider. It has no loop of its own: whoever waits for a job calls it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from workflow.common.codes import Failure, NoReplyCause
from workflow.common.errors import DefinitionError
from workflow.features.batch_api import job_requests, jobs
from workflow.ledger.storage import Stale
from workflow.loop.recovery import backoff_seconds
from workflow.runtime.resources import Resources
from workflow.runtime.runs import Run, Stop
from workflow.store.tasks import PAGE

# While tasks are still being run, their requests are left this long for others to join them.
GATHER_SECONDS = 60.0
FAILURES_THAT_STOP_A_RUN = 5
# How soon a waiting process notices what another has done.
_LOOK_SECONDS = 1.0

logger = logging.getLogger("workflow")


class Courier:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._store, self._agents = resources, resources.store, [*resources.agents]
        self._one_at_a_time = asyncio.Lock()
        self.resting = 0  # how many are between rounds

    async def tidy(self, run: Run) -> None:
        """Cancel and delete what no task waits for any more."""
        if await self._store.read_async(partial(jobs.exist_for, agents=self._agents)):
            async with self._one_at_a_time:
                await self._run_errands(run)
                await self._wake()

    async def make_round(self, run: Run, *, is_gathered: bool) -> float | None:
        """Do whatever is due. Returns when more will be, or None if nothing is under way."""
        store, times = self._store, []
        async with self._one_at_a_time:
            for group in await store.read_async(partial(jobs.unsent, agents=self._agents)):
                if run.stopped or not (is_gathered or store.clock.now() >= group.since + GATHER_SECONDS):
                    times.append(store.clock.now() + _LOOK_SECONDS)
                    continue
                formed = await store.write_async(partial(jobs.form, group=group, now=store.clock.now()))
                times += [formed.again_at] if formed.again_at and not formed.job_id else []
                if formed.hold:
                    run.pass_over(group.batch, Stop(*formed.hold))
            await self._run_errands(run)
            due = await store.read_async(partial(jobs.due_times, agents=self._agents))
            if await self._wake():
                times.append(store.clock.now())
            # A job that is still due is in another worker's hands.
            times += [at if at > store.clock.now() else store.clock.now() + _LOOK_SECONDS for at in due.values()]
        return min(times, default=None)

    async def rest(self, run: Run, until: float | None, at_least: float = 0.0) -> None:
        seconds = _LOOK_SECONDS if until is None else min(self._store.clock.seconds_until(until), _LOOK_SECONDS)
        stopped = asyncio.Event()
        run.on_stop.add(stopped.set)
        self.resting += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if run.stopped else max(seconds, at_least)):
                    await stopped.wait()
        finally:
            run.on_stop.discard(stopped.set)
            self.resting -= 1

    async def _run_errands(self, run: Run) -> None:
        store = self._store
        for job_id, due_at in (await store.read_async(partial(jobs.due_times, agents=self._agents))).items():
            if due_at <= store.clock.now() and not run.stopped:
                with suppress(Stale):  # another worker has the job now
                    await self._run_errand(run, job_id)

    async def _run_errand(self, run: Run, job_id: str) -> None:
        # Imported late, with the SDK.
        from workflow.features.batch_api.client import BatchApi
        from workflow.features.batch_api.job_steps import MAX_POLL_SECONDS, CallFailed, Errand

        store = self._store
        job = await store.write_async(
            partial(jobs.take, job_id=job_id, worker=store.writer.id, now=store.clock.moment())
        )
        if job is None:
            return
        prepared = await self._resources.prepared(job.agent)
        if not prepared.routes:
            raise DefinitionError(
                f"Agent {job.agent} has requests in the Batch API. Give it one client until they end."
            )
        errand = Errand(store, BatchApi(prepared.routes[0].model), prepared.agent, job)
        try:
            await errand.run()
        except CallFailed as failure:
            miss, failures = failure.miss, job.failures + 1
            pause = max(min(backoff_seconds(failures, job_id), MAX_POLL_SECONDS), miss.retry_after or 0.0)
            await errand.change(worker=None, failures=failures, due_at=store.clock.now() + pause)
            logger.warning("A call to the Batch API failed, and will be tried again: %s", miss.message)
            is_down = failures % FAILURES_THAT_STOP_A_RUN == 0 and miss.cause is not NoReplyCause.THROTTLED
            if is_down or miss.cause is NoReplyCause.UNAVAILABLE:
                run.stop(Stop(Failure.MODEL_UNAVAILABLE, miss.message))

    async def _wake(self) -> bool:
        store, any_woken = self._store, False
        while await store.read_async(job_requests.has_news):
            if not (woken := await store.write_async(partial(job_requests.wake_answered, limit=5 * PAGE))):
                break
            any_woken = True
            self._resources.on_woken(woken)
        return any_woken


class StandingRounds:
    """A standing worker's rounds. They run beside its claims, so that a long upload holds up no task."""

    def __init__(
        self,
        courier: Courier,
        run: Run,
        spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"],
        on_end: Callable[["asyncio.Task[None]"], None],
    ) -> None:
        self._courier, self._run, self._spawn, self._on_end = courier, run, spawn, on_end
        self.under_way: asyncio.Task[None] | None = None
        self._is_idle = self._is_settled = False
        self._next_start_at = 0.0

    def keep_up(self, *, has_jobs: bool, is_idle: bool) -> bool:
        """Returns whether there is anything to wait for. The requests of a batch that is held back are not."""
        self._is_idle, self._is_settled = is_idle, self._is_settled and is_idle
        is_running = self.under_way is not None and not self.under_way.done()
        if has_jobs and not is_running and time.monotonic() >= self._next_start_at:
            self.under_way = self._spawn(self._make_rounds())
            self.under_way.add_done_callback(self._on_end)
            return True
        return is_running or (has_jobs and not self._is_settled)

    async def _make_rounds(self) -> None:
        while not self._run.stopped:
            self._is_settled = was_idle = self._is_idle
            if (next_at := await self._courier.make_round(self._run, is_gathered=was_idle)) is None:
                break
            self._is_settled = False
            await self._courier.rest(self._run, next_at, 0.01)
        self._next_start_at = time.monotonic() + _LOOK_SECONDS
