"""Tells a table's rows from what reports put among and below them: rules, totals and notes."""

import re

from workflow.features.batches.reading.cells import quoted

_TOTAL = (
    r"(?:(?:grand |sub-?)?totals?|sum|totaa?le?|sous-total|total général|(?:gesamt|zwischen)?summe|gesamt|"
    r"(?:gesamt)?ergebnis|итого|合计|总计|小计|汇总|合計|總計|総計|小計|集計)"
)
_FOOTER = re.compile(
    rf"{_TOTAL}\b[\W\d]*((rows?|records?)\W*)?"
    r"|\(\d+ rows?( affected)?\)|page \d+ of \d+|\W*end of (report|file|data)\W*",
    re.IGNORECASE,
)
_OF_A_GROUP = re.compile(rf"{_TOTAL}(?: for| of)?[ :-]+(.+?):?|(.+?)[ :-]+(?:{_TOTAL}|count|average):?", re.IGNORECASE)
_MAX_LABEL_CHARS = 300


def is_rule(filled: list[str]) -> bool:
    """Whether a row is only a drawn line, as database shells print under the header."""
    return not any(cell.strip("-=_+:| ") for cell in filled) and any(len(cell) > 1 for cell in filled)


class FooterFinder:
    """Is given each row of one table in turn, and says which are totals or notes."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._above: dict[int, str] = {}  # each column's latest value
        self._was_footer = False

    def fault(self, cells: list[str], *, after_gap: bool, has_sum: bool) -> str | None:
        """Why the row is no data, or None. `has_sum` says that a formula in it adds up its own column."""
        filled = {place: cell for place, cell in enumerate(cells) if cell}
        first = next(iter(filled.values()))
        label = first if has_sum or _FOOTER.fullmatch(first) else self._subtotal_in(filled)
        is_remark = self._width > 1 and (len(filled) == 1 or first.endswith((":", "\uff1a")))
        is_note = is_remark and (after_gap or self._was_footer)
        self._was_footer = bool(label) or is_note
        if label:
            return f"{quoted(label)} looks like a total or a footer."
        self._above |= filled
        return f"{quoted(first)} stands apart from the table, and looks like a note." if is_note else None

    def _subtotal_in(self, filled: dict[int, str]) -> str | None:
        """The cell that says "Acme Total" under "Acme". Without that, "Total Fitness" is a name like any other."""
        for place, cell in filled.items():
            above = self._above.get(place, cell)
            is_longer = len(above) < len(cell) < _MAX_LABEL_CHARS and above in cell
            if is_longer and (group := _OF_A_GROUP.fullmatch(cell)) and above in group.groups():
                return cell
        return None
