"""For a run that has done what it can with its tasks: which of them can go on, waiting for jobs if need be."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple

from workflow.core.codes import WaitReason
from workflow.database.store import Store
from workflow.runtime.jobs.courier import Courier
from workflow.runtime.runs import Run
from workflow.runtime.watcher import is_at_rest
from workflow.store import claims

_IDS_AT_ONCE = 2000
# The more tasks wait, the less often they are looked at, so that looking takes a small share of the time.
_REST_SECONDS_A_TASK = 0.0002
_REST_SECONDS_A_WAITER = 0.02  # each child, and each call of `run`, waits by itself

Spawn = Callable[[Coroutine[Any, Any, Any]], "asyncio.Task[Any]"]


class Resting(NamedTuple):
    moved: list[str]  # they can go on
    in_jobs: list[str]
    others: list[str]


async def until_some_move(store: Store, courier: Courier, run: Run, ids: list[str], spawn: Spawn) -> Resting:
    """Returns at once unless some wait for a job. `spawn` runs what must not be cancelled with the caller."""
    next_at: float | None = 0.0
    while True:
        found = await _sort(store, ids)
        if found.moved or not found.in_jobs or run.stopped or (next_at is None and run.held_back):
            return found
        if next_at != 0.0:
            at_least = len(ids) * _REST_SECONDS_A_TASK + (1 + courier.resting) * _REST_SECONDS_A_WAITER
            await courier.rest(run, next_at, at_least)
        next_at = await asyncio.shield(spawn(courier.make_round(run, is_gathered=True)))


async def _sort(store: Store, ids: list[str]) -> Resting:
    found = Resting([], [], [])
    for start in range(0, len(ids), _IDS_AT_ONCE):
        page = ids[start : start + _IDS_AT_ONCE]
        progress, now = await store.read_async(partial(claims.progress_of, ids=page)), store.clock.now()
        for task_id in page:
            its = progress[task_id]
            at_rest = found.in_jobs if its.code == WaitReason.JOB else found.others
            (at_rest if is_at_rest(its, now) else found.moved).append(task_id)
    return found
