"""xlsx: the one visible sheet that has the header. Hidden columns are read; hidden sheets are not.

openpyxl reads the workbook's structure. The cells are streamed here, because its own streaming mode keeps
every string in memory and does not tell of hidden rows, merged cells, or formulas that were never calculated.
"""

import re
import sqlite3
import warnings
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import BadZipFile

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.utils.datetime import from_ISO8601
from openpyxl.xml.constants import ARC_STYLE, SHARED_STRINGS, SHEET_MAIN_NS

from workflow.batch.cells import BadLine, Record, clean, quoted
from workflow.batch.number_formats import moment_text, number_text
from workflow.batch.table import GridRow, find_header, read_table, refuse_headless
from workflow.core.errors import InputError

# Real sheets unpack to 10 or 20 times their size. A file far beyond that was made to exhaust its reader.
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 50_000_000

_NS = f"{{{SHEET_MAIN_NS}}}"
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
# The built-in date formats of the Chinese, Japanese and Korean editions, which openpyxl does not list.
_FORMATS = {**dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd"), **BUILTIN_FORMATS}
_DAMAGE = (BadZipFile, zlib.error, EOFError, SyntaxError, LookupError, TypeError, ValueError, OSError, RuntimeError)


def read_workbook(path: Path, needed: list[str]) -> Iterator[Record | BadLine]:
    with path.open("rb") as file, closing(sqlite3.connect("")) as strings:
        try:
            reader = ExcelReader(file, read_only=True, keep_links=False)
            unpacked = sum(member.file_size for member in reader.archive.infolist())
            if unpacked > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size):
                raise InputError(f"{path} unpacks to over {MAX_EXPANSION} times its size. Save the sheet as CSV UTF-8.")
            yield from _records(path, _Workbook(reader, strings), needed)
        except InputError:
            raise
        except _DAMAGE:
            raise InputError(
                f"{path} is damaged, has a password, or is not an xlsx workbook. "
                'Open it and save it as "Excel Workbook", with no password.'
            ) from None


def _records(path: Path, book: "_Workbook", needed: list[str]) -> Iterator[Record | BadLine]:
    headers = {name: header for name in book.sheets if (header := find_header(book.grid(name), needed))}
    if len(headers) > 1:
        raise InputError(
            f"{path} has rows on several sheets: {', '.join(map(quoted, headers))}. "
            "Hide or delete all but the one to run."
        )
    if headers:
        name, header = headers.popitem()
        yield from read_table(book.grid(name), header, delimited=False)
    else:
        for name in book.sheets:
            refuse_headless(book.grid(name), needed)


class _Workbook:
    def __init__(self, reader: ExcelReader, strings: sqlite3.Connection) -> None:
        with warnings.catch_warnings(action="ignore"):  # They are about features that would be lost on saving.
            reader.read_manifest()
            reader.read_workbook()
            self.sheets = {
                str(sheet.name): str(part.target)
                for sheet, part in reader.parser.find_sheets()
                if sheet.state == "visible"
            }
        self._archive = reader.archive
        self._epoch = reader.wb.epoch
        self._formats = self._number_formats() or ["General"]
        self._strings = strings
        strings.execute("CREATE TABLE strings (number INTEGER PRIMARY KEY, text BLOB)")
        if shared := next((part for part in reader.package.Override if part.ContentType == SHARED_STRINGS), None):
            texts = (_text(item).encode() for item in self._elements(shared.PartName[1:], "si"))
            strings.executemany("INSERT INTO strings VALUES (?, ?)", enumerate(texts))

    def grid(self, sheet: str) -> Iterator[GridRow]:
        line = 0
        for element in self._elements(self.sheets[sheet], "row", "mergeCell"):
            if element.tag == f"{_NS}row":
                line = int(element.get("r", line + 1))
                row = self._row(line, element)
                if any(row.cells):
                    yield row
            else:
                area = element.get("ref", "").split(":")
                top, bottom = (coordinate_to_tuple(corner)[0] for corner in (area[0], area[-1]))
                if bottom > top:
                    fault = f"the cells {':'.join(area)} are merged. Unmerge them and give each row its own value."
                    yield GridRow(bottom, [], fault)

    def _row(self, line: int, row: Element) -> GridRow:
        texts: dict[int, str] = {}
        fault = None
        column = 0
        for cell in row.findall(f"{_NS}c"):
            column = coordinate_to_tuple(place)[1] if (place := cell.get("r")) else column + 1
            try:
                text = clean(_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), self._cell(cell)))
            except ValueError as error:
                text, fault = "?", fault or f"the cell {place or column} {error}"
            if text:
                texts[column] = text
        if row.get("hidden") in ("1", "true"):
            fault = "the row is hidden or filtered out. Show it if it should run, or delete it."
        return GridRow(line, [texts.get(column, "") for column in range(1, max(texts, default=0) + 1)], fault)

    def _cell(self, cell: Element) -> str:
        kind, stored = cell.get("t", "n"), cell.findtext(f"{_NS}v")
        if kind == "inlineStr":
            return "".join(map(_text, cell))
        if not stored:
            if cell.find(f"{_NS}f") is not None and (kind != "str" or stored is None):
                raise ValueError("is a formula that was never calculated. Open the file in a spreadsheet and save it.")
            return ""
        match kind:
            case "s":
                found = self._strings.execute("SELECT text FROM strings WHERE number = ?", (stored,)).fetchone()
                return bytes(found[0]).decode()
            case "n":
                return number_text(stored, self._formats[int(cell.get("s", 0))], self._epoch)
            case "b":
                return "TRUE" if stored in ("1", "true") else "FALSE"
            case "d":
                return moment_text(from_ISO8601(stored))
            case "e":
                raise ValueError(f"holds the spreadsheet error {quoted(stored)}. Correct it.")
        return stored

    def _number_formats(self) -> list[str]:
        if ARC_STYLE not in self._archive.namelist():
            return []
        styles = fromstring(self._archive.read(ARC_STYLE))
        codes = _FORMATS | {
            int(custom.attrib["numFmtId"]): custom.attrib["formatCode"]
            for custom in styles.iterfind(f"{_NS}numFmts/{_NS}numFmt")
        }
        return [codes.get(int(xf.get("numFmtId", 0)), "General") for xf in styles.iterfind(f"{_NS}cellXfs/{_NS}xf")]

    def _elements(self, part: str, *names: str) -> Iterator[Element]:
        """Each whole element of those names, which is then dropped from the tree."""
        tags = {_NS + name for name in names}
        parents: list[Element] = []
        with self._archive.open(part) as source:
            for event, element in iterparse(source, events=("start", "end")):
                if event == "start":
                    parents.append(element)
                    continue
                parents.pop()
                if element.tag in tags:
                    yield element
                    parents[-1].remove(element)


def _text(item: Element) -> str:
    """A string's plain text or formatted runs, without the reading aids that East Asian editions add."""
    return "".join(holder.findtext(f"{_NS}t", "") for holder in (item, *item.findall(f"{_NS}r")))
