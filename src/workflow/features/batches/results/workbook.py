"""Writes a table of results as xlsx, a row at a time, with a sheet of totals.

A column of amounts is stored as numbers. Every other string is stored as text, so none is run or taken for a number.
"""

import re
import tempfile
from collections.abc import Iterable
from decimal import Decimal
from typing import IO

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter

from workflow.common.text import dumps, loads, printable
from workflow.features.batches.reading.number_formats import EXACT_DIGITS
from workflow.features.batches.results.totals import Totals, amount_in

# Excel's limit, in UTF-16 units.
MAX_CELL_CHARS = 32_767
_CUT = " [cut: write .csv or .jsonl for the whole text]"
# Excel reads _x0041_ as "A", and XML has no place for the last two.
_UNSAFE = re.compile("_(?=x[0-9A-Fa-f]{4}_)|[\ufffe\uffff]")
_NARROWEST, _WIDEST = 12, 40


def write_workbook(file: IO[bytes], headings: list[str], rows: Iterable[list[object]]) -> None:
    book, totals = Workbook(write_only=True), Totals(headings)
    # Which columns hold only amounts is known after the last row.
    with tempfile.TemporaryFile() as copy:
        for row in rows:
            totals.add(row)
            copy.write(f"{dumps(row)}\n".encode())
        copy.seek(0)
        _add_sheet(book, "Results", headings, (_with_amounts(loads(line.decode()), totals.summed) for line in copy))
    header, *sums = totals.table()
    _add_sheet(book, "Totals", list(map(str, header)), sums)
    book.save(file)


def _with_amounts(row: list[object], places: list[int]) -> list[object]:
    for place in places:
        if isinstance(row[place], str) and (amount := amount_in(row[place])) is not None:
            row[place] = amount
    return row


def _add_sheet(book: Workbook, title: str, headings: list[str], rows: Iterable[list[object]]) -> None:
    sheet = book.create_sheet(title)

    def cell(value: object, font: Font | None = None) -> object:
        if value is None or (isinstance(value, int | float) and abs(value) < 10**EXACT_DIGITS):
            return value
        if isinstance(value, Decimal):
            made = WriteOnlyCell(sheet, float(value))
            made.number_format = re.sub("[0-9]", "0", re.sub(r"^-?[0-9]+", "0", f"{value:f}"))  # 12.50 stays 12.50
            return made
        made = WriteOnlyCell(sheet, _text(value if isinstance(value, str) else dumps(value)))
        made.data_type = "s"  # openpyxl takes "=1" for a formula, and "#N/A" for an error
        if font:
            made.font = font
        return made

    sheet.freeze_panes = "B2"
    for place, heading in enumerate(headings, 1):
        is_wide = heading in ("answer", "input") or (place == 1 and heading == "status")
        width = _WIDEST if is_wide else min(_WIDEST, max(_NARROWEST, len(heading) + 4))
        sheet.column_dimensions[get_column_letter(place)].width = width
    sheet.append([cell(heading, Font(bold=True)) for heading in headings])
    last = 1
    for row in rows:
        sheet.append([cell(value) for value in row])
        last += 1
    if title == "Results":
        sheet.auto_filter.ref = f"A1:{get_column_letter(len(headings))}{last}"


def _text(text: str) -> str:
    text = _UNSAFE.sub(lambda found: f"_x{ord(found[0]):04X}_", printable(text.replace("\r\n", "\n")))
    units = text.encode("utf-16-le")
    if len(units) <= 2 * MAX_CELL_CHARS:
        return text
    return units[: 2 * (MAX_CELL_CHARS - len(_CUT))].decode("utf-16-le", errors="ignore") + _CUT
