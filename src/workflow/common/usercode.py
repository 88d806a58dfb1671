"""Runs users' functions, so that a blocking one stalls nothing else."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from workflow.common.text import storable
from workflow.common.threads import helper_threads

_MAX_TRACE_CHARS = 20_000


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
    return storable("".join(traceback.format_exception(error))[-_MAX_TRACE_CHARS:])
