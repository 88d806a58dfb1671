"""Keyword arguments that a TypedDict declares, and Python itself therefore does not check."""

from collections.abc import Mapping

from workflow.common.errors import InputError


def check_keywords(given: Mapping[str, object], declared: type, noun: str = "option") -> None:
    if unknown := given.keys() - declared.__annotations__.keys():
        raise InputError(f"There is no {noun} {min(unknown)}. Use: {', '.join(declared.__annotations__)}.")
