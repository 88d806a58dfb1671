"""Tables: from a grid of cells to records, and the grid of a CSV or TSV file. `workbook.py` makes that of a sheet.

It finds the header, and refuses whatever below it is not plain data.
"""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Literal

from workflow.features.batches.reading.cells import (
    AN_OPERATION_ID,
    GARBLED,
    MAX_ROW_CHARS,
    BadLine,
    Record,
    clean,
    column_name,
    listed_columns,
    nearest_hint,
    quoted,
)
from workflow.features.batches.reading.footers import FooterFinder, is_rule
from workflow.features.batches.reading.source import Reading, Source, ignore_option

# Room for a report's title block, without searching a whole file that has no header.
MAX_TITLE_ROWS = 20

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!|#{4,})")
# Excel writes a number this way from twelve digits on, and the rest of them are gone.
_ROUNDED_NUMBER = re.compile(r"-?[1-9]([.,][0-9]+[Ee]\+?|[Ee]\+)0?(1[1-9]|[2-9][0-9])")
_SEPARATOR_LINE = re.compile(r'"?sep=([,;\t|])"?[,;\t ]*\n', re.IGNORECASE)
# How exports keep Excel from dropping zeros. Excel saves ="007" again as 007, so both must read alike.
_TEXT_FORMULA = re.compile(r'="([^"]*)"')


@dataclass(frozen=True, slots=True)
class GridRow:
    """A row that is not empty. Its faults do not matter in a title, or in a column that is ignored."""

    line: int
    cells: list[str]
    faults: dict[int, str] = field(default_factory=dict)  # by the column's place, from 1
    unformatted: dict[int, str | float] = field(default_factory=dict)  # likewise, where a number's text may mislead
    other_reading: dict[int, str] = field(default_factory=dict)  # likewise; see `Record`
    doubts: dict[int, str] = field(default_factory=dict)  # likewise, where a number is stored one way and shown another
    hidden: bool = False
    after_gap: bool = False  # the row above it is empty
    has_sum: bool = False  # a formula in it adds up the rows above

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def find_header(grid: Iterable[GridRow], reading: Reading) -> GridRow | None:
    """The first row that names every needed column. Rows above it must be narrower, as a title is."""
    widest = 0
    for row in islice(grid, MAX_TITLE_ROWS + 1):
        names = set(map(reading.name_of, row.cells))
        if names.issuperset(reading.needed):
            return row if widest <= 1 or widest < len(row.filled) else None
        widest = max(widest, len(row.filled))
    return None


def refuse_headless(grid: Iterable[GridRow], reading: Reading) -> None:
    """Raise BadLine for a grid in which no header was found, unless it is empty.

    It shows the row that was likeliest meant as the header, rather than a title.
    """
    if not (top := list(islice(grid, MAX_TITLE_ROWS + 1))):
        return
    needed = reading.needed

    def lacking_in(row: GridRow) -> list[str]:
        return [name for name in needed if name not in map(reading.name_of, row.cells)]

    # A row that lacks none was refused for lying below wider ones, and so is data.
    meant = min(top, key=lambda row: (len(lacking_in(row) or needed), len(row.filled) <= 1))
    lacking = lacking_in(meant)
    # A row that names no column may be data.
    is_shown = len(lacking or needed) < len(needed) or not any(map(reading.is_sensitive, reading.parameters or ()))
    found = listed_columns(meant.filled) if is_shown else "none"
    spare = [name for name in map(reading.name_of, meant.filled) if is_shown and name not in needed]
    which = f" It lacks {listed_columns(lacking)}.{nearest_hint(lacking[0], spare)}" if lacking else ""
    lacks_input = reading.needs_input and not any("input" in map(column_name, row.cells) for row in top)
    hint = ' A file with no "input" column needs a template, such as --template "Refund {order_id}".'
    raise BadLine(
        meant.line,
        f"expected a header that names {', '.join(map(quoted, needed))}, "
        f"but found {found}. Put the header first and check its names.{which}"
        f"{hint if lacks_input else ''}",
    )


def read_table(
    grid: Iterable[GridRow], header: GridRow, reading: Reading, *, delimited: bool
) -> Iterator[Record | BadLine]:
    """A record or a bad line for each row below the header. `delimited` says that the grid is from CSV or TSV."""
    headings = [reading.name_of(cell) for cell in header.cells]
    spelled = [column_name(cell) for cell in header.cells]
    last_named = max(number for number, name in enumerate(headings, 1) if name)
    names = {place: name for place, name in enumerate(headings, 1) if reading.keeps(name, place)}
    _check_header(header.line, names, reading)
    matched = [place for place, name in names.items() if name in reading.matched]
    tenants: dict[str, str] = {}
    left_out = below = 0
    footers = FooterFinder(len(header.filled))
    for row in grid:
        if row.line <= header.line:
            if reading.is_statement and row.line < header.line and not _is_title(row, matched):
                yield BadLine(row.line, "it is above the header, but may be a line. Move it below, or delete it.")
            continue
        if (filled := row.filled) and is_rule(filled):
            continue
        below += bool(filled)
        if filled and below < (reading.header_rows or 1):
            continue
        if filled and below == 1 and reading.header_rows is None and reading.is_batch:
            _refuse_second_header(row, spelled)
        footer = _footer_fault(row, footers, headings, reading)
        if row.hidden and reading.hidden_rows == "skip":
            left_out += 1
            continue
        if footer:
            yield BadLine(row.line, footer, {name: cell for name, cell in _named(row, names) if cell})
            continue
        # Even an empty extra cell is refused: a stray separator may have pushed every value one column on.
        if delimited and not last_named <= len(row.cells) <= len(headings):
            yield BadLine(
                row.line,
                f"it has {len(row.cells)} cell(s), but the header has {last_named}. Put double quotes around text "
                "that holds a separator or a line break, keep the separators of empty cells, and delete any notes.",
            )
            continue
        for place in range(len(headings) + 1, len(row.cells) + 1):
            if reading.keeps("", place):
                names[place] = ""
        cells = {place: cell for place, cell in enumerate(row.cells, 1) if cell and place in names}
        if names.get(1) == "" and cells.get(1, "").isdecimal():
            del cells[1]  # the row numbers that pandas and R write
        values = {names[place]: cell for place, cell in cells.items() if names[place]}
        if row.hidden and reading.hidden_rows is None and not reading.is_statement:
            choice = "To run only the visible rows, add --hidden-rows skip; to run all, --hidden-rows run."
            raise BadLine(
                row.line, f"the row is hidden or filtered out. Show it, or delete it.{reading.option_hint(choice)}"
            )
        if faults := [fault + reading.ignore_hint(names[at] or at) for at, fault in row.faults.items() if at in names]:
            if not row.cells:  # it is about rows that have been read already
                raise BadLine(row.line, faults[0])
            yield BadLine(row.line, faults[0], values)
        elif not (row.cells if reading.is_statement else cells):
            continue
        elif fault := _row_fault(row, spelled) or _cell_fault(cells, names, reading) or _tenant_fault(values, tenants):
            yield BadLine(row.line, fault, values if all(map(names.get, cells)) else None)
        elif doubted := next((at for at in row.doubts if at in cells), None):
            yield _in_doubt(row, doubted, names[doubted], reading)
        else:
            exact, other = (
                {names[at]: text for at, text in each.items() if names.get(at)}
                for each in (row.unformatted, row.other_reading)
            )
            yield Record(row.line, values, values | exact if exact else None, values | other if other else None)
    if left_out:
        reading.notes.append(f"Hidden rows left out: {left_out:,}")


def _named(row: GridRow, names: dict[int, str]) -> Iterator[tuple[str, str]]:
    return ((names[place], cell) for place, cell in enumerate(row.cells, 1) if names.get(place))


def _in_doubt(row: GridRow, place: int, name: str, reading: Reading) -> BadLine:
    """The fault of a number that is stored one way and shown another.

    A batch's is raised, since one option settles it for the whole file.
    """
    if reading.is_batch:
        doubt = f"{quoted(name)} holds one number, but shows another." if reading.is_sensitive(name) else None
        choice = "Say which is meant, with --numbers stored or --numbers shown."
        raise BadLine(row.line, f"{doubt or row.doubts[place]} {choice}{reading.ignore_hint(name)}")
    advice = "For what it holds, give the column the format General. For what it shows, save the sheet as CSV UTF-8."
    return BadLine(row.line, f"{row.doubts[place]} {advice}")


def _refuse_second_header(row: GridRow, headings: list[str]) -> None:
    """Raise BadLine if the first row under the header has a cell that spells the name of its own column."""
    for cell, heading in zip(row.cells, headings, strict=False):
        is_heading = len(heading) > 1 and column_name(cell).replace("_", "") == heading.replace("_", "")
        if is_heading and not _row_fault(row, headings):
            raise BadLine(
                row.line,
                f"{quoted(cell)} is the name of its column, so the header may take several rows. Say how many, "
                "as in --header-rows 3. If this row is a task, add --header-rows 1.",
            )


def _footer_fault(row: GridRow, footers: FooterFinder, headings: list[str], reading: Reading) -> str | None:
    if reading.all_rows or not any(row.cells):
        return None
    if not (fault := footers.fault(row.cells, after_gap=row.after_gap, has_sum=row.has_sum)):
        return None
    # A statement's row that names an effect is a line, whatever else it says.
    if reading.is_statement and any(AN_OPERATION_ID.search(cell.lower()) for cell in row.cells):
        return None
    for heading, cell in zip(headings, row.cells, strict=False):
        fault = fault.replace(quoted(cell), reading.shown(heading, cell)) if cell else fault
    return f"{fault} Delete the row.{reading.batch_hint('If every row is a task, add --all-rows.')}"


def _is_title(row: GridRow, read: Collection[int]) -> bool:
    """Whether a row above a statement's header is sure to be none of its lines. `read` has the columns that count."""
    if not row.filled:  # it stands for merged cells
        return True
    first, *rest = row.filled
    if any(AN_OPERATION_ID.search(cell.lower()) for cell in row.filled):
        return False
    is_words = not rest and any(word.isalpha() for word in first.split())
    return (
        is_words or first.endswith((":", "\uff1a")) or not any(row.cells[at - 1] for at in read if at <= len(row.cells))
    )


def _check_header(line: int, names: dict[int, str], reading: Reading) -> None:
    places: dict[str, list[int]] = {}
    for place, name in names.items():
        places.setdefault(name, []).append(place)
    if repeated := {name: each for name, each in places.items() if name and len(each) > 1}:
        which = ", and ".join(f"{len(each)} columns are named {quoted(name)}" for name, each in repeated.items())
        options = " ".join(ignore_option(place) for each in repeated.values() for place in each[1:])
        advice = reading.batch_hint(f"To keep only the first of each name, add {options}.")
        raise BadLine(line, f"{which}. Give each its own name.{advice}")
    if GARBLED.search("".join(names.values())):
        raise BadLine(line, "the header is garbled. Type it again.")


def _row_fault(row: GridRow, names: list[str]) -> str | None:
    filled = row.filled
    if column_name(filled[0]) in names and [*map(column_name, filled)] == [*filter(None, names)]:
        return "it repeats the header. Delete it."
    return None


def _cell_fault(cells: dict[int, str], names: dict[int, str], reading: Reading) -> str | None:
    for place, cell in cells.items():
        if not (name := names[place]):
            fault = f"there is a value in column {place}, which has no header. Name the column or delete it."
        elif GARBLED.search(cell):
            fault = f"{quoted(name)} is garbled: it holds a NUL or half a character. Type it again."
        elif _SPREADSHEET_ERROR.fullmatch(cell):
            fault = f"{quoted(name)} holds the spreadsheet error {quoted(cell)}. Correct the cell."
        elif _ROUNDED_NUMBER.fullmatch(cell):
            fault = (
                f"{quoted(name)} is {reading.shown(name, cell)}, a long number that a spreadsheet has rounded. "
                "Format the column as Text and enter the original values again."
            )
        else:
            continue
        return fault + reading.ignore_hint(name or place)
    return None


def _tenant_fault(values: dict[str, str], spellings: dict[str, str]) -> str | None:
    """What is wrong with a tenant that an earlier row spells otherwise, or None.

    Keys count within a tenant, so an order under both `acme` and `Acme` would be refunded twice.
    """
    tenant = values.get("tenant")
    if not tenant:
        return None
    first = spellings.setdefault(unicodedata.normalize("NFKC", tenant).casefold().rstrip(".,;。"), tenant)
    if unicodedata.normalize("NFC", first) == unicodedata.normalize("NFC", tenant):
        values["tenant"] = first  # nobody can see that the two differ
        return None
    return (
        f"the tenant {quoted(tenant)} is spelled {quoted(first)} above. "
        "Spell it one way; if they are two tenants, use JSON Lines."
    )


def read_delimited(source: Source, separators: str) -> Iterator[Record | BadLine]:
    """The records of CSV or TSV.

    The separator is the one that a `sep=` line names, or else the one of `separators` that reveals the header.
    """
    # The module's limit is process-wide, and its default is less than one long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    reading = source.reading
    if declared := _SEPARATOR_LINE.fullmatch(next(source.lines(), "")):
        separators = declared[1]
    headers: dict[str, GridRow] = {}
    faults: dict[str, BadLine] = {}
    for separator in separators:
        try:
            if header := find_header(_delimited_grid(source, separator), reading):
                headers[separator] = header
        except BadLine as fault:
            faults[separator] = fault
    if headers:
        separator = min(headers, key=lambda each: (headers[each].line, -len(headers[each].filled)))
        reading.has_semicolons = separator == ";"
        yield from read_table(_delimited_grid(source, separator), headers[separator], reading, delimited=True)
    elif len(faults) == len(separators):
        raise max(faults.values(), key=lambda fault: fault.line)
    else:
        refuse_headless(_delimited_grid(source, next(each for each in separators if each not in faults)), reading)
        raise BadLine(1, "it is empty, with no header. Check that it is the right file, and that it was saved.")


def _delimited_grid(source: Source, separator: str) -> Iterator[GridRow]:
    reading, lines = source.reading, source.lines()
    first = next(lines, "")
    taken: list[str] = []  # the lines of the row at hand

    def taking() -> Iterator[str]:
        for text in chain(["\n" if _SEPARATOR_LINE.fullmatch(first) else first], lines):
            taken.append(text)
            yield text

    quoting: Literal[0, 3] = csv.QUOTE_NONE if reading.quoting == "none" else csv.QUOTE_MINIMAL
    reader = csv.reader(taking(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    as_text = reading.option_hint("If the file's quotes are plain text, add --quoting none.")
    line, after_gap = 1, False
    try:
        for raw in reader:
            if len(taken) > 1 and reading.quoting is None and _each_is_a_row(taken, separator, len(raw)):
                raise BadLine(
                    line,
                    f'a quote (") opens here and closes on line {reader.line_num}, yet each of those lines has the '
                    f"cells of a whole row.{as_text}{reading.option_hint('If they are one row, add --quoting csv.')}",
                )
            cells = [clean(guard[1] if (guard := _TEXT_FORMULA.fullmatch(cell)) else cell) for cell in raw]
            if any(cells):
                yield GridRow(line, cells, after_gap=after_gap)
            line, after_gap = reader.line_num + 1, not any(cells)
            taken.clear()
    except csv.Error:
        cause = 'a quoted cell is never closed, or has text after its closing quote. Write a quote in a cell as "".'
        raise BadLine(line, cause + as_text) from None


def _each_is_a_row(lines: list[str], separator: str, width: int) -> bool:
    """Whether the lines of one quoted cell each have the cells of a whole row, so that the quote may be plain text.

    Many programs write tabs and bars with no quoting. With commas quoting is the rule, and prose is full of them.
    """
    if separator not in "\t|" or width < 2:
        return False
    return all(line.count(separator) == width - 1 for line in lines if line.strip())
