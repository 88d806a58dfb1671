"""Runs blocking work and users' hooks off the event loop, in pools of threads.

They are daemon threads, since a hung tool must not keep its process from exiting. The event loop's own pool is never
used, since users' tools can fill it.
"""

import asyncio
import contextvars
import inspect
import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any, ParamSpec, TypeVar

from workflow.common.errors import InputError, WorkflowError
from workflow.common.text import storable

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 30.0
_MAX_TRACE_CHARS = 20_000


def green_threads() -> str | None:
    """The library that has replaced this process's threads with greenlets, if one has."""
    library = threading.get_ident.__module__.partition(".")[0]
    return library if library in ("gevent", "eventlet") else None


def _check_patches() -> None:
    """Raises InputError if our threads are greenlets and our locks or queues are not, or the reverse. That hangs."""
    library = green_threads()
    if (library and Lock is not threading.Lock) or (SimpleQueue.__module__.startswith("gevent") and not library):
        raise InputError(
            f"{library or 'gevent'} has patched this process only in part, or after workflow was imported. "
            "Patch all of it, before any other import."
        )


def start_thread(name: str, target: Callable[[], object]) -> Thread:
    """Start a daemon thread. Raises WorkflowError if the process can have no more."""
    _check_patches()
    thread = Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        raise WorkflowError("This process cannot start a thread. Raise its limit on threads, or its memory.") from None
    return thread


class Threads:
    """A pool that starts threads as they are needed, up to `limit`, and ends those that stay idle."""

    def __init__(self, name: str, limit: float = float("inf")) -> None:
        self._name, self._limit = name, limit
        self.reset()

    def reset(self) -> None:
        """Forget every thread and all queued work, as a forked child must."""
        self._work: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._lock = Lock()
        self._alive = 0
        self._free = 0  # below zero while work queues

    def reserve(self) -> bool:
        """Set a thread aside for `run_reserved`, so that the work will not queue. False if none can be had."""
        with self._lock:
            try:
                self._grow()
            except WorkflowError:
                return False
            if self._free <= 0:
                return False
            self._free -= 1
            return True

    def give_back(self) -> None:
        """Count a thread as free again: its work is done, or its reservation will not be used."""
        with self._lock:
            self._free += 1

    def run_reserved(self, work: Callable[[], object]) -> None:
        self._work.put(partial(contextvars.copy_context().run, work))

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        """Run the work in a thread. If no more can be started, it waits for one that is there."""
        future: Future[T] = Future()
        with self._lock:
            try:
                self._grow()
            except WorkflowError:
                if not self._alive:
                    raise
            self._free -= 1
        self.run_reserved(partial(_run_into, future, work))
        return future

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "asyncio.Future[T]":
        """Like `submit`, with a future for the running event loop."""
        return asyncio.wrap_future(self.submit(partial(function, *args, **kwargs)))

    def close(self) -> None:
        with self._lock:
            for _ in range(self._alive):
                self._work.put(None)
            self._free, self._alive = self._free - self._alive, 0

    def _grow(self) -> None:
        if self._free <= 0 and self._alive < self._limit:
            start_thread(self._name, self._serve)
            self._alive, self._free = self._alive + 1, self._free + 1

    def _serve(self) -> None:
        while True:
            try:
                work = self._work.get(timeout=_IDLE_SECONDS)
            except Empty:
                with self._lock:
                    # The last one stays, since it may not be possible to start another.
                    if self._free > 0 and self._alive > 1:
                        self._alive, self._free = self._alive - 1, self._free - 1
                        return
                continue
            if work is None:
                return
            work()
            del work
            self.give_back()


def _run_into(future: "Future[T]", work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


tool_threads = Threads("workflow-tool")
# For users' hooks, and for whatever an engine must do without blocking its event loop.
helper_threads = Threads("workflow-helper")
if hasattr(os, "register_at_fork"):
    for _pool in (tool_threads, helper_threads):
        os.register_at_fork(after_in_child=_pool.reset)


async def call_hook(timeout: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an authorizer, reconciler, key function or validator. Whatever goes wrong is an Exception."""

    def blocking() -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            # asyncio cannot carry StopIteration in a future.
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                raise
            raise RuntimeError(trace_of(error)) from None

    async with asyncio.timeout(timeout):
        try:
            if inspect.iscoroutinefunction(function):
                return await function(*args, **kwargs)
            result = await helper_threads.call(blocking)
            return await result if inspect.isawaitable(result) else result
        except (SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            raise RuntimeError(f"{type(error).__name__} was raised") from error


def trace_of(error: BaseException) -> str:
    """The end of an error's traceback, as text that can be stored."""
    return storable("".join(traceback.format_exception(error))[-_MAX_TRACE_CHARS:])
