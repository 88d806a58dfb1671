"""DBOS: a workflow of plain steps. It is async or run in threads, and is called directly or through a queue."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import cycle

from dbos import DBOS, SetWorkflowID

from ..job import IN_FLIGHT, Job
from ..setting import Setting
from ..workload import CENTS, STEPS, Item, Payments, answer_for
from . import System
from .dbos import POLL_SECONDS, configure


@asynccontextmanager
async def start(setting: Setting, payments: Payments) -> AsyncIterator[System]:
    configure(setting)
    threads, loop = ThreadPoolExecutor(IN_FLIGHT), asyncio.get_running_loop()
    answers: dict[str, asyncio.Future[str]] = {}

    async def step(item: str, cents: int) -> Item:
        return await payments.refund(item, cents)

    def blocking_step(item: str, cents: int) -> Item:
        return payments.blocking_refund(item, cents)

    steps = [DBOS.step(name=name)(step) for name in STEPS]
    blocking_steps = [DBOS.step(name=f"blocking_{name}")(blocking_step) for name in STEPS]

    @DBOS.workflow()
    async def onboard(id: str, calls: int) -> str:
        return answer_for([await each(item, CENTS) for item, each in zip(Job(id, calls).items, cycle(steps))])

    @DBOS.workflow()
    def blocking_onboard(id: str, calls: int) -> str:
        answer = answer_for([each(item, CENTS) for item, each in zip(Job(id, calls).items, cycle(blocking_steps))])
        if waiting := answers.pop(id, None):  # spares a queue the cost of polling for results
            loop.call_soon_threadsafe(waiting.set_result, answer)
        return answer

    DBOS.launch()

    async def run_async(job: Job) -> object:
        with SetWorkflowID(job.id):
            return await onboard(job.id, job.calls)

    def run_blocking(job: Job) -> object:
        with SetWorkflowID(job.id):
            return blocking_onboard(job.id, job.calls)

    async def enqueue(job: Job) -> object:
        answer = answers[job.id] = loop.create_future()
        with SetWorkflowID(job.id):
            await asyncio.to_thread(queue.enqueue, blocking_onboard, job.id, job.calls)
        return await answer

    if setting.way == "a queue":
        queue = await DBOS.register_queue_async("onboarding", polling_interval_sec=POLL_SECONDS)
        yield System(enqueue)
    elif setting.way == "threads":
        yield System(lambda job: loop.run_in_executor(threads, run_blocking, job))
    else:
        yield System(run_async)
