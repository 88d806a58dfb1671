"""CSV and TSV. The separator is the one that a `sep=` line names, or else the one that reveals the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from workflow.batch.cells import MAX_ROW_CHARS, BadLine, Record, clean, text_lines
from workflow.batch.table import GridRow, find_header, read_table, refuse_headless

_SEPARATOR_LINE = re.compile(r'"?sep=([,;\t|])"?[,;\t ]*\n', re.IGNORECASE)
# How exports keep Excel from dropping zeros. Excel saves ="007" again as 007, so both must read alike.
_TEXT_FORMULA = re.compile(r'="([^"]*)"')


def read_delimited(path: Path, needed: list[str]) -> Iterator[Record | BadLine]:
    # The module's limit is process-wide, and its default is less than one long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    declared = _SEPARATOR_LINE.fullmatch(next(text_lines(path), ""))
    separators = declared[1] if declared else "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    headers: dict[str, GridRow] = {}
    faults: dict[str, BadLine] = {}
    for separator in separators:
        try:
            if header := find_header(_grid(path, separator), needed):
                headers[separator] = header
        except BadLine as fault:
            faults[separator] = fault
    if headers:
        separator = min(headers, key=lambda each: (headers[each].line, -len(headers[each].filled)))
        yield from read_table(_grid(path, separator), headers[separator], delimited=True)
    elif len(faults) == len(separators):
        raise max(faults.values(), key=lambda fault: fault.line)
    else:
        refuse_headless(_grid(path, next(each for each in separators if each not in faults)), needed)


def _grid(path: Path, separator: str) -> Iterator[GridRow]:
    lines = text_lines(path)
    first = next(lines, "")
    reader = csv.reader(
        chain(["\n" if _SEPARATOR_LINE.fullmatch(first) else first], lines),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for raw in reader:
            cells = [clean(guard[1] if (guard := _TEXT_FORMULA.fullmatch(cell)) else cell) for cell in raw]
            if any(cells):
                yield GridRow(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise BadLine(
            line, 'a quoted cell is never closed, or has text after its closing quote. Write a quote in a cell as "".'
        ) from None
