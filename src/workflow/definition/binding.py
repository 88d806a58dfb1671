"""Functions that come with some of their arguments: partials and methods."""

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar, cast

T = TypeVar("T")

# Stands for `self` while a class is being defined, so that a method is checked as it will be called.
NO_INSTANCE = object()


def innermost(function: Any) -> Any:
    """Under every partial and every decorator."""
    while isinstance(function := inspect.unwrap(function, stop=_is_partial), partial):
        function = function.func
    return function


def open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those that no partial has fixed. `inspect` gives a fixed keyword as a default, which a caller may override."""
    outermost = inspect.unwrap(function, stop=_is_partial)
    if not isinstance(outermost, partial):
        return list(inspect.signature(function).parameters.values())
    return [
        each for each in open_parameters(outermost.func)[len(outermost.args) :] if each.name not in outermost.keywords
    ]


def bound(function: T, instance: object) -> T:
    """A function from a class's body that takes `self`, as a method of `instance`. Anything else, as it is."""
    plain: Any = function.__func__ if isinstance(function, MethodType) and awaits_instance(function) else function
    if not inspect.isfunction(plain) or plain.__qualname__.rpartition(".")[0].endswith("<locals>"):
        return function
    is_method = "." in plain.__qualname__ and next(iter(inspect.signature(plain).parameters), None) == "self"
    return cast(T, MethodType(plain, instance)) if is_method else function


def awaits_instance(function: object) -> bool:
    return isinstance(function, MethodType) and function.__self__ is NO_INSTANCE


def _is_partial(function: object) -> bool:
    return isinstance(function, partial)
