"""The event loop that an engine runs on: our own, for the blocking classes, or the caller's, which may end early."""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from functools import cache
from threading import Event, RLock, Thread, current_thread
from typing import Any, TypeVar

from workflow.common.errors import Command, InputError
from workflow.common.threads import green_threads, start_thread

T = TypeVar("T")

_LOOP_THREAD = "workflow-loop"
# How soon it is noticed that a caller's loop has closed.
_CLOSED_POLL_SECONDS = 0.25

_starting = RLock()  # a signal handler may call `stop` while its thread is in here


def own_loop() -> asyncio.AbstractEventLoop:
    """The loop of the blocking classes. A process has one for life, since a client binds to the first that uses it.

    Nothing that runs when it is collected may wait for this loop: at exit its thread is already frozen.
    """
    check_real_threads()
    with _starting:
        return _loop_of(os.getpid())


def check_real_threads() -> None:
    """Raises InputError if threads are greenlets.

    All of them would then seem to be on the event loop, and one blocking call would stop the renewal of the lease.
    """
    if library := green_threads():
        raise InputError(
            f"{library} has patched this process's threads, so it cannot run, wait for or watch tasks. "
            "Here, use Engine.submit and Operator. Run tasks and ledgers in a process with real threads, such as:",
            Command("worker", options=["--app", "APP"]),
        )


def is_on_own_loop() -> bool:
    return current_thread().name == _LOOP_THREAD


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=_serve, args=(loop,), name=_LOOP_THREAD, daemon=True).start()
    return loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # Raised in a user's callback, these reach the caller through its future. They must not end the loop too.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def run_blocking(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine on our own loop, and wait for its result."""
    if is_on_own_loop():
        raise InputError("Engine would block its own event loop here. Call it from a plain `def`, or use AsyncEngine.")
    loop = own_loop()
    future = asyncio.run_coroutine_threadsafe(start(), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C; running tools still finish and are recorded


async def wait_shielded(task: "asyncio.Task[T]") -> T:
    """Wait for a task that must go on even if the caller is cancelled.

    `Task.cancel` ends the wait, since it is a request to stop waiting. A cancelled anyio scope does not: it cancels
    every later await, so that no cleanup inside it could wait for anything.
    """
    anyio = sys.modules.get("anyio")  # without it, there is no such scope
    with anyio.CancelScope(shield=True) if anyio else nullcontext():
        return await asyncio.shield(task)


class LoopMonitor:
    """Calls a function, in a thread of its own, once an event loop has closed. asyncio has no hook for that."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_closed: Callable[[], None]) -> None:
        self._loop, self._on_closed, self._stopped = loop, on_closed, Event()
        self._thread = start_thread("workflow-loop-monitor", self._monitor)

    def stop(self) -> None:
        """End the thread. If the loop has closed, this waits until the function has returned."""
        self._stopped.set()
        self._thread.join()

    def _monitor(self) -> None:
        while not (self._stopped.is_set() or self._loop.is_closed()):
            self._stopped.wait(_CLOSED_POLL_SECONDS)
        if self._loop.is_closed():
            self._on_closed()
