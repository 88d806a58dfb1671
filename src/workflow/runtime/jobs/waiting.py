"""For a run that has done what it can with its tasks: which of them can go on, waiting for jobs if need be."""

import asyncio
import time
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
# However many tasks wait, looking at them takes this share of the time at most.
_LOOKING_SHARE = 0.1

Spawn = Callable[[Coroutine[Any, Any, Any]], "asyncio.Task[Any]"]


class Resting(NamedTuple):
    moved: list[str]  # they can go on
    in_jobs: list[str]
    others: list[str]


async def until_some_move(store: Store, courier: Courier, run: Run, ids: list[str], spawn: Spawn) -> Resting:
    """Returns at once unless some wait for a job. `spawn` runs what must not be cancelled with the caller."""
    next_at: float | None = 0.0
    while True:
        began = time.monotonic()
        found = await _sort(store, ids)
        if found.moved or not found.in_jobs or run.stopped or (next_at is None and run.held_back):
            return found
        if next_at != 0.0:
            await courier.rest(run, next_at, (time.monotonic() - began) / _LOOKING_SHARE)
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
