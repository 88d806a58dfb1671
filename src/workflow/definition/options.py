"""Checks shared by the options of tools and agents."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from workflow.common.errors import DefinitionError
from workflow.common.text import dumps, loads

# Ten years: beyond any real wait, and a due time that far off still fits every clock and column.
MAX_SECONDS = 315_360_000


@contextmanager
def defining(subject: str) -> Iterator[None]:
    """Say whose declaration a refusal is about."""
    try:
        yield
    except DefinitionError as error:
        raise DefinitionError(f"{subject}: {error}") from None


def seconds(option: str, value: object, *, zero: bool = False) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):  # noqa: SIM102
        if 0 < value <= MAX_SECONDS or (zero and value == 0):
            return float(value)
    lowest = "0 or more" if zero else "above 0"
    raise DefinitionError(f"{option} is {value!r}. Give a number of seconds, {lowest} and at most {MAX_SECONDS:,}.")


def dollars(option: str, value: object, *, zero: bool = False) -> float:
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):  # noqa: SIM102
        if 0 < float(value) < 1e12 or (zero and value == 0):
            return float(value)
    raise DefinitionError(f"{option} is {value!r}. Give a number of US dollars, {'0 or more' if zero else 'above 0'}.")


def count(option: str, value: object, *, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < lowest:
        raise DefinitionError(f"{option} is {value!r}. Give a whole number, {lowest} or more.")
    return value


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise DefinitionError(f"{option} is {value!r}. Give True or False.")
    return value


def one_of(option: str, value: object, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise DefinitionError(f"{option} is {value!r}. Choose one of: {', '.join(choices)}.")


def names(option: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, tuple | list | set | frozenset) and all(isinstance(name, str) for name in value):
        # A set's order differs between processes, and the order of a key is part of an operation's id.
        return tuple(value if isinstance(value, tuple | list) else sorted(value))
    raise DefinitionError(f"{option} is {value!r}. Give a name or a tuple of names.")


def check_callable(option: str, function: Any, positional: tuple[str, ...], keywords: tuple[str, ...] = ()) -> None:
    try:
        inspect.signature(function).bind(*positional, **dict.fromkeys(keywords))
    except (TypeError, ValueError) as error:
        shape = ", ".join([*positional, *(f"{name}=..." for name in keywords)])
        cause = error if callable(function) else "it is not a function"
        raise DefinitionError(f"{option} is called as ({shape}), but {cause}. Give a function of that shape.") from None


def json_copy(option: str, value: object) -> Any:
    try:
        return loads(dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise DefinitionError(
            f"{option} is not JSON ({error}). Use only dicts, lists, text, finite numbers, booleans and None."
        ) from None
