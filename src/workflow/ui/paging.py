"""Numbered pages of a sequence."""

from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Page(Generic[T]):
    """One page of a sequence. A number past the end gives the last page."""

    def __init__(self, everything: Sequence[T], size: int, number: int) -> None:
        self.total = len(everything)
        self.last = max(1, -(-self.total // size))
        self.number = min(number, self.last)
        self.skipped = (self.number - 1) * size
        self.items = everything[self.skipped : self.skipped + size]
