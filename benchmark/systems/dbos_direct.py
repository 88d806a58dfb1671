"""DBOS: a workflow with one step, whose id is the key."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID

from ..setting import Setting
from ..workload import Item, Payments
from . import System
from .callers import as_tasks, in_threads
from .dbos import configure


@asynccontextmanager
async def start(setting: Setting, payments: Payments) -> AsyncIterator[System]:
    configure(setting)

    @DBOS.step()
    async def step(item: str, cents: int) -> Item:
        return await payments.refund(item, cents)

    @DBOS.step()
    def blocking_step(item: str, cents: int) -> Item:
        return payments.blocking_refund(item, cents)

    @DBOS.workflow()
    async def workflow(item: str, cents: int) -> Item:
        return await step(item, cents)

    @DBOS.workflow()
    def blocking_workflow(item: str, cents: int) -> Item:
        return blocking_step(item, cents)

    async def refund(item: str, cents: int) -> Item:
        with SetWorkflowID(item):
            return await workflow(item, cents)

    def blocking_refund(item: str, cents: int) -> Item:
        with SetWorkflowID(item):
            return blocking_workflow(item, cents)

    DBOS.launch()
    yield in_threads(blocking_refund) if setting.callers == "threads" else as_tasks(refund)
