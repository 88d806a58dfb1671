"""A procedure whose steps are keyed side effects, with one `run` for each task and default settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import cycle

from workflow import AsyncEngine, Caller, procedure, tool

from ..job import Job
from ..setting import Setting
from ..workload import CENTS, STEPS, Item, Payments, answer_for
from . import System
from .ours import answer_of


@asynccontextmanager
async def start(setting: Setting, payments: Payments) -> AsyncIterator[System]:
    async def step(item: str, cents: int) -> Item:
        """Do one thing to the outside world."""
        return await payments.refund(item, cents)

    def blocking_step(item: str, cents: int) -> Item:
        """Do one thing to the outside world."""
        return payments.blocking_refund(item, cents)

    tools = [tool(step if setting.way == "async tools" else blocking_step, name=name, key="item") for name in STEPS]

    @procedure(tools=tools)
    def onboard(call: Caller, id: str, calls: int) -> str:
        items = Job(id, calls).items
        return answer_for([call(each, item=item, cents=CENTS) for item, each in zip(items, cycle(tools))])

    async with AsyncEngine([onboard], database=setting.url) as engine:

        async def run(job: Job) -> object:
            return answer_of(await engine.run(onboard, {"id": job.id, "calls": job.calls}, id=job.id))

        yield System(run)
