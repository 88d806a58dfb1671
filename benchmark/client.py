"""The measured process: it starts one system, then does what the parent asks."""

import asyncio
import importlib
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from .job import ANSWER, IN_FLIGHT, Job
from .setting import Setting
from .systems import System
from .workload import Model, Payments

T = TypeVar("T")


async def in_lanes(work: Callable[[T], Awaitable[object]], jobs: Iterable[T], lanes: int = IN_FLIGHT) -> list[object]:
    """Work through `jobs`, with `lanes` of them under way at a time."""
    waiting = iter(jobs)

    async def lane() -> list[object]:
        return [await work(job) for job in waiting]

    return list(itertools.chain(*await asyncio.gather(*(lane() for _ in range(lanes)))))


async def perform(system: System, command: str, jobs: list[Job], seconds: float | None, lanes: int) -> dict[str, Any]:
    began_at, started, cpu_started = time.time(), time.perf_counter(), time.process_time()
    loop_started = time.thread_time()
    if command == "run":
        in_time = itertools.takewhile(lambda _: seconds is None or time.perf_counter() - started < seconds, jobs)
        answers = await in_lanes(system.run, in_time, lanes)
    elif command == "recover" and system.recover:
        answers = await system.recover(jobs)
    elif command == "submit" and system.submit:
        answers = await in_lanes(system.submit, jobs)
    else:
        raise ValueError(f"This system cannot {command}")
    loop = time.thread_time() - loop_started
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    if command != "submit" and (wrong := [answer for answer in answers if answer != ANSWER]):
        raise RuntimeError(f"{len(wrong)} tasks gave a wrong answer, such as {wrong[0]!r}")
    return {"tasks": len(answers), "seconds": elapsed, "cpu_seconds": cpu, "loop_seconds": loop, "began_at": began_at}


def main(parent: Connection, setting: Setting) -> None:
    name = setting.entrant.system + ("_direct" if setting.callers else "_procedure" if setting.way else "")
    module = importlib.import_module(f"{__package__}.systems.{name}")
    payments = Payments(
        setting.ledger,
        result_bytes=setting.result_bytes,
        kill_inside=setting.kill_inside,
        time_refunds=setting.time_refunds,
    )

    async def obey() -> None:
        async with module.start(setting, payments) as system:
            order: Any
            while order := await asyncio.to_thread(parent.recv):
                parent.send(await perform(system, *order) | {"cpu_at_refunds": payments.cpu_at_refunds})
        await Model.close_all()
        parent.send("closed")

    asyncio.run(obey())
