"""From a grid of cells, CSV or xlsx, to records: find the header, and refuse whatever below it is not plain data."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from workflow.batch.cells import GARBLED, BadLine, Record, column_name, quoted

# Room for a report's title block, without searching a whole file that has no header.
MAX_TITLE_ROWS = 20

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!|#{4,})")
# Excel writes a number this way from twelve digits on, and the rest of them are gone.
_ROUNDED_NUMBER = re.compile(r"[1-9]([.,][0-9]+)?E\+(1[1-9]|[2-9][0-9])")
_FOOTER = re.compile(
    r"((grand |sub-?)?totals?|sum|summe|gesamt|合计|总计|小计|合計|總計|小計)\b[\W\d]*((rows|records)\W*)?"
    r"|\(\d+ rows?( affected)?\)|page \d+ of \d+|\W*end of (report|file|data)\W*",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W\d_]{4}|[\u4e00-\u9fff]{2}")


@dataclass(frozen=True, slots=True)
class GridRow:
    """A row that is not empty. `fault` says why it cannot be data, which does not matter in a title."""

    line: int
    cells: list[str]
    fault: str | None = None

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def find_header(grid: Iterable[GridRow], needed: list[str]) -> GridRow | None:
    """The first row that names every needed column. Rows above it must be narrower, as a title is."""
    widest = 0
    for row in islice(grid, MAX_TITLE_ROWS + 1):
        if set(needed) <= set(map(column_name, row.cells)):
            return row if widest <= 1 or widest < len(row.filled) else None
        widest = max(widest, len(row.filled))
    return None


def refuse_headless(grid: Iterable[GridRow], needed: list[str]) -> None:
    """Shows the row that was likeliest meant as the header, rather than a title. An empty grid passes."""
    if not (top := list(islice(grid, MAX_TITLE_ROWS + 1))):
        return
    meant = next((row for row in top if len(row.filled) > 1), top[0])
    lacks_input = "input" in needed and not any("input" in map(column_name, row.cells) for row in top)
    hint = ' A file with no "input" column needs a template, such as --template "Refund {order_id}".'
    raise BadLine(
        meant.line,
        f"expected a header that names {', '.join(map(quoted, needed))}, "
        f"but found {', '.join(map(quoted, meant.filled[:12]))}. Put the header first and check its names."
        f"{hint if lacks_input else ''}",
    )


def read_table(grid: Iterable[GridRow], header: GridRow, *, delimited: bool) -> Iterator[Record | BadLine]:
    names = [column_name(cell) for cell in header.cells]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise BadLine(header.line, f"{count} columns are named {quoted(name)}. Rename or remove one.")
    if GARBLED.search("".join(names)):
        raise BadLine(header.line, "the header is garbled. Type it again.")
    last_named = max(number for number, name in enumerate(names, 1) if name)
    tenants: dict[str, str] = {}
    for row in grid:
        if row.line <= header.line:
            continue
        # Even an empty extra cell is refused: a stray separator may have pushed every value one column on.
        if delimited and not last_named <= len(row.cells) <= len(names):
            yield BadLine(
                row.line,
                f"it has {len(row.cells)} cell(s), but the header has {last_named}. Put double quotes around text "
                "that holds a separator or a line break, keep the separators of empty cells, and delete any notes.",
            )
        elif (
            fault := row.fault
            or _row_fault(row, names)
            or _cell_fault(row, names)
            or _tenant_fault(row, names, tenants)
        ):
            yield BadLine(row.line, fault)
        else:
            yield Record(row.line, {name: cell for name, cell in zip(names, row.cells, strict=False) if cell})


def _row_fault(row: GridRow, names: list[str]) -> str | None:
    first, *rest = row.filled
    if column_name(first) in names and [*map(column_name, row.filled)] == [*filter(None, names)]:
        return "it repeats the header. Delete it."
    if _FOOTER.fullmatch(first) and not any(map(_WORD.search, rest)):
        return f"{quoted(first)} looks like a total or a footer. Delete the row; if it is a task, use JSON Lines."
    return None


def _cell_fault(row: GridRow, names: list[str]) -> str | None:
    for number, cell in enumerate(row.cells, 1):
        if not cell:
            continue
        if number > len(names) or not names[number - 1]:
            return f"{quoted(cell)} is in column {number}, which has no header. Name the column or delete it."
        if GARBLED.search(cell):
            return f"{quoted(cell)} is garbled. Type it again, or export the original again."
        if _SPREADSHEET_ERROR.fullmatch(cell):
            return f"{quoted(names[number - 1])} holds the spreadsheet error {quoted(cell)}. Correct the cell."
        if _ROUNDED_NUMBER.fullmatch(cell):
            return (
                f"{quoted(names[number - 1])} is {quoted(cell)}, a long number that a spreadsheet has rounded. "
                "Format the column as Text and enter the original values again."
            )
    return None


def _tenant_fault(row: GridRow, names: list[str], spellings: dict[str, str]) -> str | None:
    """Keys count within a tenant, so an order under both `acme` and `Acme` would be refunded twice."""
    tenant = dict(zip(names, row.cells, strict=False)).get("tenant")
    if not tenant:
        return None
    first = spellings.setdefault(unicodedata.normalize("NFKC", tenant).casefold().rstrip(".,;。"), tenant)
    if first == tenant:
        return None
    return (
        f"the tenant {quoted(tenant)} is spelled {quoted(first)} above. "
        "Spell it one way; if they are two tenants, use JSON Lines."
    )
