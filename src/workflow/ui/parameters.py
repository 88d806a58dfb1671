"""Reads a request's parameters. What cannot be used is refused by name."""

from collections.abc import Collection

from starlette.requests import Request

from workflow.common.errors import InputError
from workflow.common.text import MAX_NAME_CHARS, is_name

_MAX_DIGITS = 9


def name(request: Request, key: str) -> str | None:
    value: str | None = request.path_params.get(key) or request.query_params.get(key) or None
    if value is not None and not is_name(value):
        raise InputError(f"The value of {key} is over {MAX_NAME_CHARS} characters or holds a NUL. No id is like that.")
    return value


def required(request: Request, key: str) -> str:
    if (value := name(request, key)) is None:
        raise InputError(f"This address needs a value for {key}. Start from the overview.")
    return value


def choice(request: Request, key: str, choices: Collection[str]) -> str | None:
    value = name(request, key)
    if value is not None and value not in choices:
        raise InputError(f"There is no {key} {value}. Use: {', '.join(choices)}.")
    return value


def position(request: Request, key: str) -> int:
    """A page or a step, counted from 1."""
    value = name(request, key) or "1"
    if not (value.isdecimal() and len(value) <= _MAX_DIGITS and int(value)):
        raise InputError(f"The value of {key} must be a whole number from 1 to {10**_MAX_DIGITS - 1:,}, not {value}.")
    return int(value)
