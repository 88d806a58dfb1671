"""Enters each agent's lifespan when its `deps` are first needed, and leaves them all together."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from workflow.common.errors import DefinitionError
from workflow.definition.agent import Agent

logger = logging.getLogger("workflow")


class Lifespans:
    def __init__(self) -> None:
        self._holders: list[asyncio.Task[None]] = []
        self._deps: dict[str, asyncio.Future[Any]] = {}
        self._closing = asyncio.Event()

    async def close(self) -> None:
        self._closing.set()
        for error in filter(None, await asyncio.gather(*self._holders, return_exceptions=True)):
            # The tasks' outcomes are stored, and this must not pass for one of them.
            logger.warning("A lifespan failed as it ended: %s: %s", type(error).__name__, error)

    async def deps_of(self, agent: Agent) -> Any:
        if agent.lifespan is None:
            return None
        entered = self._deps.get(agent.name)
        if entered is None or (entered.done() and entered.exception()):
            entered = self._deps[agent.name] = asyncio.get_running_loop().create_future()
            # One task enters and leaves it, as task groups and cancel scopes inside it require.
            self._holders.append(asyncio.create_task(self._hold(agent.name, agent.lifespan, entered)))
        return await asyncio.shield(entered)

    async def _hold(self, name: str, lifespan: Callable[[], Any], entered: "asyncio.Future[Any]") -> None:
        async with AsyncExitStack() as stack:
            try:
                manager = lifespan()
                if isinstance(manager, AbstractAsyncContextManager):
                    entered.set_result(await stack.enter_async_context(manager))
                elif hasattr(manager, "__enter__"):
                    # One thread enters and leaves it, as a sqlite3 connection requires.
                    thread = stack.enter_context(ThreadPoolExecutor(1))
                    in_thread, held = partial(asyncio.get_running_loop().run_in_executor, thread), ExitStack()
                    stack.push_async_callback(in_thread, held.close)
                    entered.set_result(await in_thread(held.enter_context, manager))
                else:
                    raise TypeError("it gave no context manager; put @contextmanager or @asynccontextmanager on it")
            except (Exception, SystemExit) as error:
                failure = DefinitionError(f"The lifespan of agent {name} failed: {type(error).__name__}: {error}")
                failure.__cause__ = error
                entered.set_exception(failure)
                return
            await self._closing.wait()
