"""For a run that has done what it can with its tasks: which of them can go on, waiting for jobs if need be."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from workflow.common.codes import WaitReason
from workflow.database.store import Store
from workflow.features.batch_api.poller import Courier
from workflow.runtime.jobs.spool import IdSpool
from workflow.runtime.runs import Run
from workflow.runtime.watcher import is_at_rest
from workflow.store import claims

# The more tasks wait, the less often they are looked at, so that looking takes a small share of the time.
_REST_SECONDS_A_TASK = 0.0002
_REST_SECONDS_A_WAITER = 0.02  # each child, and each call of `run`, waits by itself

Spawn = Callable[[Coroutine[Any, Any, Any]], "asyncio.Task[Any]"]


async def until_some_move(store: Store, courier: Courier, run: Run, ids: IdSpool, spawn: Spawn) -> bool:
    """Whether any can go on. Returns at once unless some wait for a job.

    `spawn` runs what must not be cancelled with the caller.
    """
    next_at: float | None = 0.0
    while True:
        any_in_job = False
        for page in ids.pages():
            progress, now = await _progress(store, page), store.clock.now()
            if not all(is_at_rest(its, now) for its in progress):
                return True
            any_in_job = any_in_job or any(its.code == WaitReason.JOB for its in progress)
        if not any_in_job or run.stopped or (next_at is None and run.held_back):
            return False
        if next_at != 0.0:
            at_least = len(ids) * _REST_SECONDS_A_TASK + (1 + courier.resting) * _REST_SECONDS_A_WAITER
            await courier.rest(run, next_at, at_least)
        next_at = await asyncio.shield(spawn(courier.make_round(run, is_gathered=True)))


async def sort_out(store: Store, ids: IdSpool, *, in_jobs: IdSpool, others: IdSpool) -> None:
    """Adds each to one of the two."""
    for page in ids.pages():
        progress, now = await _progress(store, page), store.clock.now()
        for task_id, its in zip(page, progress, strict=True):
            (in_jobs if its.code == WaitReason.JOB and is_at_rest(its, now) else others).append(task_id)


async def _progress(store: Store, ids: list[str]) -> list[claims.Progress]:
    found = await store.read_async(partial(claims.progress_of, ids=ids))
    return [found[task_id] for task_id in ids]
