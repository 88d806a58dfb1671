"""`Engine`: the blocking face of `AsyncEngine`."""

import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from functools import cache, partial, wraps
from threading import Lock
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

from anyio.from_thread import BlockingPortal, start_blocking_portal

from workflow.definition.agent import Agent
from workflow.engine.asynchronous import AsyncEngine, EngineOptions
from workflow.engine.deployed import Deployed
from workflow.runtime.runs import Stop

P = ParamSpec("P")
T = TypeVar("T")

_starting = Lock()


@cache
def _portal_of(pid: int) -> tuple[BlockingPortal, object]:
    """One event loop for the life of the process, since an agent's client binds to the loop that first uses it."""
    manager = start_blocking_portal(name="workflow-loop")
    return manager.__enter__(), manager


def _portal() -> BlockingPortal:
    with _starting:
        return _portal_of(os.getpid())[0]


def _wait(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    future: Future[T] = _portal().start_task_soon(start)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C; running tools still finish and are recorded


def _blocking(
    method: Callable[Concatenate[AsyncEngine, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Engine", P], T]:
    @wraps(method)
    def call(engine: "Engine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _wait(partial(method, engine._engine, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[AsyncEngine, P], AsyncGenerator[T]],
) -> Callable[Concatenate["Engine", P], Iterator[T]]:
    @wraps(method)
    def call(engine: "Engine", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(engine._engine, *args, **kwargs)

        async def following() -> T | None:
            return await anext(items, None)

        async def leave() -> None:
            if not getattr(items, "ag_running", False):
                await items.aclose()

        try:
            while (item := _wait(following)) is not None:
                yield item
        finally:
            _portal().start_task_soon(leave)

    return call


class Engine(Deployed):
    """Runs tasks on an event loop of its own, so it works in scripts, in threads and in a notebook."""

    def __init__(self, agents: Iterable[Agent], database: str | None = None, **options: Unpack[EngineOptions]) -> None:
        self._engine = AsyncEngine(agents, database, **options)
        self.agents = self._engine.agents
        super().__init__(self._engine.store, self.agents, masked=options.get("masked", False))

    def close(self) -> None:
        """Stop, let running tools finish and be recorded, and give up the lease."""
        _wait(self._engine.close)

    def stop(self) -> None:
        """Start nothing new from now on. Safe from any thread."""
        _portal().start_task_soon(self._engine.stop)

    @property
    def last_stop(self) -> Stop | None:
        return self._engine.last_stop

    prepare = _blocking(AsyncEngine.prepare)
    run = _blocking(AsyncEngine.run)
    stream = _iterating(AsyncEngine.stream)
    submit = _blocking(AsyncEngine.submit)
    wait = _blocking(AsyncEngine.wait)
    cancel = _blocking(AsyncEngine.cancel)
    resume = _blocking(AsyncEngine.resume)
    resuming = _iterating(AsyncEngine.resuming)
    batch = _blocking(AsyncEngine.batch)
    work = _blocking(AsyncEngine.work)
