"""A tool's result as JSON."""

import asyncio
import json
from concurrent.futures import Future
from contextlib import suppress
from types import CoroutineType, GeneratorType

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from workflow.core.text import dumps, too_deep
from workflow.core.usercode import trace_of
from workflow.ledger import envelope

_ANYTHING = TypeAdapter(object)
_NOT_JSON = envelope.unavailable("cannot be written as JSON")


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
