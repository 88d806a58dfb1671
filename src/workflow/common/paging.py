"""Splits a long sequence into pages, since Python 3.11 has no `itertools.batched`."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def in_pages(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """The items in lists of `size`, of which the last may be shorter."""
    remaining = iter(items)
    while page := list(islice(remaining, size)):
        yield page
