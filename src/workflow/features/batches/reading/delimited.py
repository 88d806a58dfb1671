"""CSV and TSV. The separator is the one that a `sep=` line names, or else the one that reveals the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from workflow.features.batches.reading.cells import MAX_ROW_CHARS, BadLine, Record, clean
from workflow.features.batches.reading.source import Source
from workflow.features.batches.reading.table import GridRow, find_header, read_table, refuse_headless

_SEPARATOR_LINE = re.compile(r'"?sep=([,;\t|])"?[,;\t ]*\n', re.IGNORECASE)
# How exports keep Excel from dropping zeros. Excel saves ="007" again as 007, so both must read alike.
_TEXT_FORMULA = re.compile(r'="([^"]*)"')


def read_delimited(source: Source, separators: str) -> Iterator[Record | BadLine]:
    # The module's limit is process-wide, and its default is less than one long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    reading = source.reading
    if declared := _SEPARATOR_LINE.fullmatch(next(source.lines(), "")):
        separators = declared[1]
    headers: dict[str, GridRow] = {}
    faults: dict[str, BadLine] = {}
    for separator in separators:
        try:
            if header := find_header(_grid(source, separator), reading.needed):
                headers[separator] = header
        except BadLine as fault:
            faults[separator] = fault
    if headers:
        separator = min(headers, key=lambda each: (headers[each].line, -len(headers[each].filled)))
        yield from read_table(_grid(source, separator), headers[separator], reading, delimited=True)
    elif len(faults) == len(separators):
        raise max(faults.values(), key=lambda fault: fault.line)
    else:
        refuse_headless(_grid(source, next(each for each in separators if each not in faults)), reading.needed)
        raise BadLine(1, "it is empty, with no header. Check that it is the right file, and that it was saved.")


def _grid(source: Source, separator: str) -> Iterator[GridRow]:
    reading, lines = source.reading, source.lines()
    first = next(lines, "")
    taken: list[str] = []  # the lines of the row at hand

    def taking() -> Iterator[str]:
        for text in chain(["\n" if _SEPARATOR_LINE.fullmatch(first) else first], lines):
            taken.append(text)
            yield text

    quoting: Literal[0, 3] = csv.QUOTE_NONE if reading.quoting == "none" else csv.QUOTE_MINIMAL
    reader = csv.reader(taking(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    as_text = reading.way_on("If the file's quotes are plain text, add --quoting none.")
    line = 1
    try:
        for raw in reader:
            if len(taken) > 1 and reading.quoting is None and _each_is_a_row(taken, separator, len(raw)):
                raise BadLine(
                    line,
                    f'a quote (") opens here and closes on line {reader.line_num}, yet each of those lines has the '
                    f"cells of a whole row.{as_text}{reading.way_on('If they are one row, add --quoting csv.')}",
                )
            cells = [clean(guard[1] if (guard := _TEXT_FORMULA.fullmatch(cell)) else cell) for cell in raw]
            if any(cells):
                yield GridRow(line, cells)
            line = reader.line_num + 1
            taken.clear()
    except csv.Error:
        cause = 'a quoted cell is never closed, or has text after its closing quote. Write a quote in a cell as "".'
        raise BadLine(line, cause + as_text) from None


def _each_is_a_row(lines: list[str], separator: str, width: int) -> bool:
    """Many programs write tabs and bars with no quoting. With commas quoting is the rule, and prose is full of them."""
    if separator not in "\t|" or width < 2:
        return False
    return all(line.count(separator) == width - 1 for line in lines if line.strip())
