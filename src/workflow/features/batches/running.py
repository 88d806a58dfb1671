"""Runs a file of rows: check, submit, run each task, report. A rerun takes the same steps and finds less to do."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from workflow.common.codes import FINISHED, Status
from workflow.common.defaults import DEFAULT_CONCURRENCY
from workflow.common.threads import helper_threads
from workflow.database import schema
from workflow.database.store import Store
from workflow.features.batches import named_batches
from workflow.features.batches.control import open_batch, with_own_name
from workflow.features.batches.job import Job
from workflow.features.batches.named_batches import BatchSettings
from workflow.features.batches.summary import BatchProgress, BatchSummary
from workflow.runtime.records import Records
from workflow.runtime.runs import Run
from workflow.runtime.scheduler import Scheduler
from workflow.runtime.scopes import run_each
from workflow.store.tasks import TaskRow

_PROGRESS_SECONDS = 0.5
# The rate is that of the last minute, so that it follows a provider that slows down.
_RATE_SAMPLES = 120

logger = logging.getLogger("workflow")


def preview(store: Store, job: Job) -> BatchSummary:
    """What a run would find. Creates no database."""
    has_log = store.is_open or schema.revision_of(store.database) is not None
    if has_log:
        store.open()
    summary = job.survey(store if has_log else None)
    summary.first_inputs = job.first_inputs()
    return summary


async def run_job(
    scheduler: Scheduler,
    records: Records,
    job: Job,
    settings: BatchSettings,
    *,
    submit_only: bool,
    on_progress: Callable[[BatchProgress], object] | None,
) -> BatchSummary:
    before = await helper_threads.call(job.survey, scheduler.store)
    if job.plan.within.unfinished and not submit_only:
        await scheduler.resources.prepared(job.agent.name)  # a missing key is found with no task stored

    settings = await with_own_name(scheduler.store, job.agent.name, settings)
    job.batch, store = settings.name, scheduler.store
    at_start = await open_batch(scheduler.resources, job, settings)

    # The run keeps the budget too, for rows whose tasks belong to another batch.
    async with scheduler.running(Run(many=True, token_budget=settings.token_budget)) as run:
        run.lane = settings.name
        run.agents = {job.agent.name}
        meter = _Meter(job.plan.within, run, on_progress)
        ticking = asyncio.create_task(meter.tick())
        try:
            # A stop does not cut this short, so that every row is in the output and can be resumed.
            pages = job.submit(scheduler.store)
            while size := await helper_threads.call(next, pages, 0):
                meter.submitted += size
            if not submit_only:
                await _run_rows(scheduler, records, job, run, meter, settings.concurrency or DEFAULT_CONCURRENCY)
        finally:
            ticking.cancel()
    meter.report()

    summary = replace(before, counts=Counter(), failures={}, blocks={}, completed_with_tool_errors=0, undone=0)
    at_end = (await store.read_async(partial(named_batches.read, names=[settings.name])))[settings.name]
    summary.tokens, summary.stop = max(run.tokens, at_end.tokens - at_start.tokens), run.stopped
    summary.name, summary.cost = settings.name, at_end.known_cost
    await helper_threads.call(_conclude, scheduler.store, job, summary)
    return summary


async def _run_rows(
    scheduler: Scheduler, records: Records, job: Job, run: Run, meter: "_Meter", concurrency: int
) -> None:
    pages = job.pages(scheduler.resources.store)
    await scheduler.watcher.sweep()

    async def unfinished() -> AsyncIterator[str]:
        while page := await helper_threads.call(next, pages, None):
            await scheduler.unblock(page)
            meter.count_passed(page)
            for row in page:
                if not row.is_over:
                    yield row.id

    async with aclosing(run_each(scheduler, run, unfinished(), concurrency)) as results:
        async for rested in results:
            if rested.state:
                meter.counts[rested.state.status] += 1
            elif not run.stopped:
                (row,) = await helper_threads.call(records.rows, [rested.task_id])
                meter.counts[Status(row.status)] += 1


def _conclude(store: Store, job: Job, summary: BatchSummary) -> None:
    if job.output is None:
        job.count(store, summary)
    else:
        job.write(job.results(store, summary))


class _Meter:
    """Counts rows as they come to rest, so that progress costs no query."""

    def __init__(self, before: BatchSummary, run: Run, listener: Callable[[BatchProgress], object] | None) -> None:
        self.submitted = 0
        self.counts = Counter[Status]()
        self._before, self._run, self._listener = before, run, listener
        self._passed = Counter[Status]()
        self._samples = deque[tuple[float, int]](maxlen=_RATE_SAMPLES)

    def count_passed(self, page: list[TaskRow]) -> None:
        """Rows that were over before the run reached them: in an earlier run, or under another worker."""
        self._passed.update(Status(row.status) for row in page if row.is_over)

    async def tick(self) -> None:
        while True:
            self.report()
            await asyncio.sleep(_PROGRESS_SECONDS)

    def report(self) -> None:
        if self._listener is None:
            return
        earlier = Counter({status: self._before.counts[status] for status in FINISHED})
        counts, rows = self.counts + (earlier | self._passed), self._before.rows
        now, rested = time.monotonic(), counts.total()
        if self.submitted < rows:
            self._samples.clear()
        self._samples.append((now, rested))
        then, rested_then = self._samples[0]
        rate = (rested - rested_then) / (now - then) if now > then else 0.0
        completed, failed = counts[Status.COMPLETED], counts[Status.FAILED] + counts[Status.CANCELLED]
        left = (rows - rested) / rate if rate else None if rested < rows else 0.0
        try:
            self._listener(
                BatchProgress(
                    rows, self.submitted, completed, failed, rested - completed - failed, self._run.tokens, rate, left
                )
            )
        except Exception:
            self._listener = None  # a broken display, such as a closed pipe, must not cost the run
            logger.exception("on_progress raised, and will not be called again.")
