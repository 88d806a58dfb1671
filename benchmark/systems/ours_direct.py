"""One wrapped call, through a ledger that all callers share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from workflow import AsyncLedger, Ledger, tool

from ..setting import Setting
from ..workload import Item, Payments
from . import System
from .callers import as_tasks, in_threads


@asynccontextmanager
async def start(setting: Setting, payments: Payments) -> AsyncIterator[System]:
    @tool(key="item")
    async def refund(item: str, cents: int) -> Item:
        return await payments.refund(item, cents)

    @tool(key="item")
    def blocking_refund(item: str, cents: int) -> Item:
        return payments.blocking_refund(item, cents)

    if setting.callers == "threads":
        with Ledger([blocking_refund], setting.url) as ledger:
            yield in_threads(ledger.wrap(blocking_refund))
    else:
        async with AsyncLedger([refund], setting.url) as async_ledger:
            yield as_tasks(async_ledger.wrap(refund))
