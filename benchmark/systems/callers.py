"""A job of one refund and no model, made from an asyncio task or from a thread."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from ..job import ANSWER, IN_FLIGHT, Job
from ..workload import CENTS, Item
from . import System


def as_tasks(refund: Callable[[str, int], Awaitable[Item]]) -> System:
    async def run(job: Job) -> object:
        receipt = await refund(job.items[0], CENTS)
        return ANSWER if receipt["cents"] == CENTS else receipt

    return System(run)


def in_threads(refund: Callable[[str, int], Item]) -> System:
    threads = ThreadPoolExecutor(IN_FLIGHT)
    return as_tasks(lambda item, cents: asyncio.wrap_future(threads.submit(refund, item, cents)))
