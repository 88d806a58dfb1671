"""Rehearses a file's next rows on a log of its own, which is then thrown away."""

import tempfile
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from workflow.common.defaults import DEFAULT_CONCURRENCY
from workflow.common.paging import in_pages
from workflow.common.threads import helper_threads
from workflow.database import schema
from workflow.database.store import Store
from workflow.features.batches import stored_files
from workflow.features.batches.job import Job
from workflow.features.batches.named_batches import BatchSettings
from workflow.features.batches.opening import open_batch
from workflow.features.batches.rehearsal import StandIn
from workflow.features.batches.results.records import RowResult
from workflow.features.batches.rows import Row
from workflow.features.batches.running import preview
from workflow.features.batches.summary import BatchSummary, Rehearsal
from workflow.features.masking.remasking import masker_for
from workflow.runtime.resources import Rates, Resources
from workflow.runtime.runs import Run
from workflow.runtime.scheduler import Scheduler
from workflow.runtime.scopes import run_each
from workflow.runtime.seams import Features
from workflow.store import tasks


async def rehearse(
    store: Store, features: Features, rates: Rates, job: Job, run: Run, settings: BatchSettings
) -> BatchSummary:
    """`store` is the real log. It is not written to, and is not created if it is not there."""
    summary = await helper_threads.call(preview, store, job)
    real = store if store.is_open else None
    with tempfile.TemporaryDirectory(prefix="workflow-rehearsal-") as folder:
        url = f"sqlite:///{Path(folder, 'rehearsal.db')}"
        with closing(Store(url, store.guard, runs_tasks=True, clock=store.clock)) as scratch:
            await helper_threads.call(schema.upgrade, scratch.database)
            await helper_threads.call(scratch.open)
            stand_in = await helper_threads.call(StandIn, job.agent, real)
            scheduler = Scheduler(Resources(scratch, features, {job.agent.name: stand_in.agent}, rates))
            try:
                # Its limits hold as in a real run, but count from nothing.
                job.batch = run.lane = settings.name
                await open_batch(scheduler.resources, job, replace(settings, delivery=None))
                await _run_rows(scheduler, real, job, run, settings.concurrency or DEFAULT_CONCURRENCY)
            finally:
                await scheduler.close()
            summary.tokens, summary.stop, summary.first_inputs = run.tokens, run.stopped, {}
            summary.rehearsal = Rehearsal(job.plan.chosen, job.plan.pending)
            results = _results(real, scratch, job, stand_in, summary.rehearsal)
            await helper_threads.call(job.write, results)
            await helper_threads.call(deque, results, 0)  # with no output, nothing has read them yet
    return summary


async def _run_rows(scheduler: Scheduler, real: Store | None, job: Job, run: Run, concurrency: int) -> None:
    scratch, pages = scheduler.resources.store, _pages(real, job)

    def submit_page() -> list[str]:
        me, now = scratch.writer.id, scratch.clock.now()
        appends = [new.queued(me, now, masker_for(new)) for new in job.submissions(real, next(pages, []))]
        scratch.write(partial(stored_files.queue, appends=appends)).result()
        return [append.task_id for append in appends]

    async def ids() -> AsyncIterator[str]:
        while page := await helper_threads.call(submit_page):
            for id in page:
                yield id

    if job.plan.chosen:
        await scheduler.resources.prepared(job.agent.name)
    async with scheduler.running(run), aclosing(run_each(scheduler, run, ids(), concurrency)) as results:
        async for _ in results:
            pass


def _pages(real: Store | None, job: Job) -> Iterator[list[Row]]:
    """The rows that a real run would work on. One that was begun is rehearsed from its start."""
    due = (each.row for each in job.within_reach(real) if each.row.planned or each.is_due)
    return in_pages(due, tasks.PAGE)


def _results(real: Store | None, scratch: Store, job: Job, stand_in: StandIn, found: Rehearsal) -> Iterator[RowResult]:
    for page in _pages(real, job):
        rows = {row.planned or row.id: row for row in page}
        stored = scratch.read(partial(tasks.read_rows, ids=list(rows)))
        for task, shown in job.tasks_shown(scratch, [stored[id] for id in rows if id in stored]):
            row = rows[task.id]
            calls = list(stand_in.calls(row.id, task))
            found.count(row.id, task, calls)
            yield replace(job.result(row, task, shown), rehearsed=calls)
