"""Absurd: tasks spawned into a queue and run by its async workers, with a step for each model call and tool call."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import cycle
from typing import Any

from absurd_sdk import AsyncAbsurd, AsyncTaskContext

from ..job import IN_FLIGHT, Job
from ..setting import Setting
from ..workload import Model, Payments, call_tool, tool_loop
from . import System

# A client has one connection, so a single one would put every commit in line.
WORKERS = 16
# The default of 0.25 s would leave slots idle.
POLL_SECONDS = 0.02
# A dead worker's task waits out its lease, so the process that will be killed takes the shortest one.
DEFAULT_LEASE_SECONDS, SHORTEST_LEASE_SECONDS = 120, 1


@asynccontextmanager
async def start(setting: Setting, payments: Payments) -> AsyncIterator[System]:
    model = Model(setting.entrant.form)
    answers: dict[str, asyncio.Future[str]] = {}
    spawned: list[str] = []

    async def support(params: Any, ctx: AsyncTaskContext) -> str:
        answer = await tool_loop(
            params["prompt"],
            lambda history: ctx.step("ask", lambda: model.ask(history)),
            lambda item: ctx.step("call", lambda: call_tool(payments, item)),
        )
        # Spares Absurd the cost of polling for results. What it stored is checked after the timing.
        answers.setdefault(params["id"], asyncio.Future()).set_result(answer)
        return answer

    clients = [AsyncAbsurd(setting.url) for _ in range(WORKERS)]
    for client in clients:
        client.register_task("support")(support)
        await client.list_queues()  # Connects, which is not safe to do from two tasks at once.
    await clients[0].create_queue()
    spawners = cycle(clients)

    async def run(job: Job) -> object:
        task = await next(spawners).spawn("support", {"id": job.id, "prompt": job.prompt}, idempotency_key=job.id)
        spawned.append(task["task_id"])
        return await answers.setdefault(job.id, asyncio.Future())

    async def recover(jobs: list[Job]) -> list[object]:
        # The idempotency key finds the task that exists.
        return [await run(job) for job in jobs]

    lease = SHORTEST_LEASE_SECONDS if setting.kill_inside else DEFAULT_LEASE_SECONDS
    async with asyncio.TaskGroup() as workers:
        for client in clients:
            workers.create_task(
                client.start_worker(claim_timeout=lease, concurrency=IN_FLIGHT // WORKERS, poll_interval=POLL_SECONDS)
            )
        yield System(run, recover)
        for client in clients:
            client.stop_worker()
    await require_completed(clients[0], spawned)


async def require_completed(client: AsyncAbsurd, task_ids: list[str]) -> None:
    for task_id in task_ids:
        stored = await client.fetch_task_result(task_id)
        if stored is None or stored.state != "completed":
            raise RuntimeError(f"Absurd did not complete task {task_id}: {stored}")
