"""Runs users' functions, so that a blocking one stalls nothing else."""

import asyncio
import contextvars
import inspect
import os
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any

from workflow.core.text import storable

_IDLE_THREAD_SECONDS = 30.0
_MAX_TRACE_CHARS = 20_000


class _Threads:
    """Work never queues here: a tool whose start is in the log has its thread at once.

    The threads are daemons, since a hung tool must not keep its process from exiting.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._work: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = Lock()
        self._idle = 0

    def start(self, work: Callable[[], object]) -> None:
        context = contextvars.copy_context()
        with self._lock:
            if self._idle:
                self._idle -= 1
            else:
                Thread(target=self._serve, name="workflow-tool", daemon=True).start()
            self._work.put(lambda: context.run(work))

    def _serve(self) -> None:
        while True:
            try:
                work = self._work.get(timeout=_IDLE_THREAD_SECONDS)
            except Empty:
                with self._lock:
                    if self._idle:
                        self._idle -= 1
                        return
                continue
            work()
            del work
            with self._lock:
                self._idle += 1


threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=threads.reset)


async def call_hook(timeout: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an authorizer, reconciler, key function or validator. Whatever goes wrong is an Exception."""
    async with asyncio.timeout(timeout):
        try:
            if inspect.iscoroutinefunction(function):
                return await function(*args, **kwargs)
            result = await _in_thread(lambda: function(*args, **kwargs))
            return await result if inspect.isawaitable(result) else result
        except (SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            raise RuntimeError(f"{type(error).__name__} was raised") from error


def _in_thread(work: Callable[[], Any]) -> "asyncio.Future[Any]":
    future: Future[Any] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(work())
        except BaseException as error:
            # asyncio cannot carry StopIteration in a future.
            carried = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if carried else RuntimeError(trace_of(error)))

    threads.start(run)
    return asyncio.wrap_future(future)


def trace_of(error: BaseException) -> str:
    return storable("".join(traceback.format_exception(error))[-_MAX_TRACE_CHARS:])
