"""Absurd: a task of plain steps, spawned into a queue. Its workers are async or threads, each with a connection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import cycle
from threading import Thread
from typing import Any

from absurd_sdk import Absurd, AsyncAbsurd, AsyncTaskContext, TaskContext

from ..job import IN_FLIGHT, Job
from ..setting import Setting
from ..workload import CENTS, STEPS, Payments, answer_for
from . import System
from .absurd import POLL_SECONDS, require_completed

SPAWNERS = 4


@asynccontextmanager
async def start(setting: Setting, payments: Payments) -> AsyncIterator[System]:
    count, kind, _ = (setting.way or "").split()
    loop = asyncio.get_running_loop()
    # These spare Absurd the cost of polling for results. What it stored is checked after the timing.
    answers: dict[str, asyncio.Future[str]] = {}
    spawned: list[str] = []

    async def onboard(params: Any, ctx: AsyncTaskContext) -> str:
        steps = zip(Job(**params).items, cycle(STEPS))
        answer = answer_for([await ctx.step(name, partial(payments.refund, item, CENTS)) for item, name in steps])
        answers.pop(params["id"]).set_result(answer)
        return answer

    def blocking_onboard(params: Any, ctx: TaskContext) -> str:
        steps = zip(Job(**params).items, cycle(STEPS))
        answer = answer_for([ctx.step(name, partial(payments.blocking_refund, item, CENTS)) for item, name in steps])
        loop.call_soon_threadsafe(answers.pop(params["id"]).set_result, answer)
        return answer

    async def connect() -> AsyncAbsurd:
        client = AsyncAbsurd(setting.url)
        client.register_task("onboard")(onboard)
        await client.create_queue()
        return client

    spawners = cycle([await connect() for _ in range(SPAWNERS)])

    async def run(job: Job) -> object:
        answer = answers[job.id] = loop.create_future()
        task = await next(spawners).spawn("onboard", {"id": job.id, "calls": job.calls}, idempotency_key=job.id)
        spawned.append(task["task_id"])
        return await answer

    workers: list[Any] = [await connect() if kind == "async" else Absurd(setting.url) for _ in range(int(count))]
    options = {"concurrency": IN_FLIGHT // len(workers), "poll_interval": POLL_SECONDS}
    threads = []
    async with asyncio.TaskGroup() as working:
        for worker in workers:
            if kind == "async":
                working.create_task(worker.start_worker(**options))
            else:
                worker.register_task("onboard")(blocking_onboard)
                threads.append(Thread(target=worker.start_worker, kwargs=options, daemon=True))
                threads[-1].start()
        yield System(run)
        for worker in workers:
            worker.stop_worker()
    for thread in threads:
        thread.join()
    await require_completed(next(spawners), spawned)
