"""Writes a table as xlsx, a row at a time. Every string is stored as text, so none is run or taken for a number."""

import re
from collections.abc import Iterable
from typing import IO

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter

from workflow.common.text import dumps, printable
from workflow.features.batches.reading.number_formats import EXACT_DIGITS

# Excel's limit, in UTF-16 units.
MAX_CELL_CHARS = 32_767
_CUT = " [cut: write .csv or .jsonl for the whole text]"
# Excel reads _x0041_ as "A", and XML has no place for the last two.
_UNSAFE = re.compile("_(?=x[0-9A-Fa-f]{4}_)|[\ufffe\uffff]")
_NARROWEST, _WIDEST = 12, 40


def write_workbook(file: IO[bytes], headings: list[str], rows: Iterable[list[object]]) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Results")

    def cell(value: object, font: Font | None = None) -> object:
        if value is None or (isinstance(value, int | float) and abs(value) < 10**EXACT_DIGITS):
            return value
        made = WriteOnlyCell(sheet, _text(value if isinstance(value, str) else dumps(value)))
        made.data_type = "s"  # openpyxl takes "=1" for a formula, and "#N/A" for an error
        if font:
            made.font = font
        return made

    sheet.freeze_panes = "B2"
    for place, heading in enumerate(headings, 1):
        width = _WIDEST if heading in ("answer", "input") else min(_WIDEST, max(_NARROWEST, len(heading) + 2))
        sheet.column_dimensions[get_column_letter(place)].width = width
    sheet.append([cell(heading, Font(bold=True)) for heading in headings])
    for row in rows:
        sheet.append([cell(value) for value in row])
    book.save(file)


def _text(text: str) -> str:
    text = _UNSAFE.sub(lambda found: f"_x{ord(found[0]):04X}_", printable(text.replace("\r\n", "\n")))
    units = text.encode("utf-16-le")
    if len(units) <= 2 * MAX_CELL_CHARS:
        return text
    return units[: 2 * (MAX_CELL_CHARS - len(_CUT))].decode("utf-16-le", errors="ignore") + _CUT
