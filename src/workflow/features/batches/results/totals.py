"""Adds up a table of results by status."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal

from workflow.features.batches.reading.cells import LIKE_THOUSANDS
from workflow.features.batches.reading.number_formats import EXACT_DIGITS
from workflow.features.batches.results.records import COLUMNS, SKIPPED

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_NAMES_A_THING = re.compile(r"(.*_)?(id|no|number|code|zip|phone|year|tenant|input)")
_OUR_NUMBERS = ("input_tokens", "output_tokens", "total_tokens", "cost")
_REMARKS = {"effects_failed": ", with work left undone", "effects_undone": ", with effects undone"}


def amount_in(value: object) -> Decimal | None:
    """The number that a cell holds, if a sheet can show it exactly as it is and it can be read in only one way."""
    if isinstance(value, str):
        is_plain = len(value) <= EXACT_DIGITS and _PLAIN_NUMBER.fullmatch(value) and not LIKE_THOUSANDS.fullmatch(value)
        return Decimal(value) if is_plain else None
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 10**EXACT_DIGITS
    return Decimal(str(value)) if is_number else None


class Totals:
    """Counts the rows that it is given, and sums each column that holds nothing but amounts.

    A skipped row is only counted, since it may be a total of the input's own.
    """

    def __init__(self, headings: list[str]) -> None:
        self._headings = headings
        self._rows = Counter[str]()
        self._sums: dict[int, defaultdict[str, Decimal]] = {
            place: defaultdict(Decimal)
            for place, heading in enumerate(headings)
            if heading in _OUR_NUMBERS or not (heading in COLUMNS or _NAMES_A_THING.fullmatch(heading))
        }

    def add(self, row: list[object]) -> None:
        cells = dict(zip(self._headings, row, strict=True))
        status = str(cells["status"]) + "".join(remark for name, remark in _REMARKS.items() if cells[name])
        self._rows[status] += 1
        for place in [each for each in self._sums if row[each] is not None and status != SKIPPED]:
            if (amount := amount_in(row[place])) is None:
                del self._sums[place]
            else:
                self._sums[place][status] += amount

    @property
    def summed(self) -> list[int]:
        """The places of the columns of amounts, from 0."""
        return [place for place, sums in self._sums.items() if sums]

    def table(self) -> Iterator[list[object]]:
        """A header, a row for each status, and one for all."""
        sums = [self._sums[place] for place in self.summed]
        yield ["status", "rows", *(f"sum_of_{self._headings[place]}" for place in self.summed)]
        for status, count in self._rows.most_common():
            yield [status, count, *(each.get(status) for each in sums)]
        yield ["all", self._rows.total(), *(sum(each.values()) for each in sums)]
