"""Runs users' functions, so that a blocking one stalls nothing else."""

import asyncio
import contextvars
import inspect
import json
import os
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from types import CoroutineType, GeneratorType
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from workflow.core import envelope
from workflow.core.text import dumps, storable, too_deep

_IDLE_THREAD_SECONDS = 30.0
_MAX_TRACE_CHARS = 20_000
_ANYTHING = TypeAdapter(object)
_NOT_JSON = envelope.unavailable("cannot be written as JSON")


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


def result_json(value: object) -> tuple[str, str | None]:
    """A result in Pydantic's JSON form, or a stand-in and the reason for it. The call has succeeded either way."""
    try:
        try:
            value = to_jsonable_python(value)
        except UnicodeEncodeError:  # Pydantic's JSON mode refuses a lone surrogate in a key, which JSON can hold
            value = _ANYTHING.dump_python(value, by_alias=True)
        # Reading it back turns NaN and the infinities into null, which Pydantic does not do inside a model.
        plain = json.loads(json.dumps(value, default=to_jsonable_python), parse_constant=lambda _: None)
        text = dumps(plain)
    except Exception as error:
        return _NOT_JSON, trace_of(error)
    if len(text) > envelope.MAX_RESULT_CHARS:
        return envelope.unavailable("is too large"), f"The result has {len(text)} characters."
    if too_deep(plain, text):
        return envelope.unavailable("is nested too deeply"), "The result is nested too deeply."
    return text, None


def finished_result_json(value: object) -> tuple[str, str | None]:
    """As `result_json`, but raises for a value that shows the work has failed, or has not been waited for."""
    data, trace = result_json(value)
    if trace and data == _NOT_JSON:
        parts: list[object] = []
        with suppress(Exception):
            to_jsonable_python(value, fallback=parts.append)
        for part in parts:
            if isinstance(part, CoroutineType):
                part.close()
        if any(isinstance(part, CoroutineType | Future | asyncio.Future) for part in parts):
            raise TypeError("The result holds a coroutine or a future that was not waited for. Await it.")
        if isinstance(value, BaseException):
            raise TypeError(f"A {type(value).__name__} was returned. Raise it.") from value
        if isinstance(value, GeneratorType | map):
            raise TypeError(f"The result is lazy, and stopped part way. Return a list.\n{trace}")
    return data, trace


class Gate:
    """Lets one task run user code with no other beside it, so that a crash can be blamed on that task."""

    def __init__(self) -> None:
        self._inside: Counter[str] = Counter()
        self._alone: str | None = None
        self._turn = asyncio.Lock()
        self._opened = asyncio.Event()
        self._left = asyncio.Event()

    def is_open_to(self, task_id: str) -> bool:
        # A task that is inside enters again for its authorizer. Held back, it could never leave for the one waiting.
        return self._alone in (None, task_id) or task_id in self._inside

    async def enter(self, task_id: str) -> None:
        while not self.is_open_to(task_id):
            await self._opened.wait()
        self._inside[task_id] += 1

    def leave(self, task_id: str) -> None:
        self._inside[task_id] -= 1
        if not self._inside[task_id]:
            del self._inside[task_id]
            self._left.set()

    async def isolate(self, task_id: str) -> None:
        await self._turn.acquire()
        self._alone = task_id
        self._opened.clear()
        while self._inside.keys() - {task_id}:
            self._left.clear()
            await self._left.wait()

    def end_isolation(self, task_id: str) -> None:
        if self._alone == task_id:
            self._alone = None
            self._opened.set()
            self._turn.release()
