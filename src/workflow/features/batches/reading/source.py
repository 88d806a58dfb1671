"""A file that is being read: the user's options, what has been found so far, and its bytes and text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workflow.common.errors import InputError
from workflow.common.text import MASK
from workflow.features.batches.reading.cells import MAX_ROW_CHARS, BadLine, column_name, quoted

FORMATS = ("jsonl", "json", "csv", "tsv", "xlsx", "parquet")


STANDARD_INPUT = "-"
_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}
# How files that are not text begin. Each has its name, the way on, and the --format that reads it.
_SIGNATURES = {
    b"PK\x03\x04": ("an xlsx workbook or a zip archive", "End its name in .xlsx, or unpack it.", "xlsx"),
    b"\xd0\xcf\x11\xe0": ("an old or locked Excel workbook", "Save it as .xlsx, with no password.", None),
    b"PAR1\x15": ("a Parquet file", "End its name in .parquet.", "parquet"),
    b"\x1f\x8b": ("compressed with gzip", "Add .gz to its name, or unpack it.", None),
    b"%PDF-": ("a PDF", "Export the rows as CSV or xlsx.", None),
}
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(slots=True, kw_only=True)
class Reading:
    """What the user has said about how to read one file, and what reading it has found."""

    needed: list[str]  # the columns that a header must name
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    ignored: frozenset[str] = frozenset()  # names, or places counted from 1
    hidden_rows: str | None = None
    quoting: str | None = None
    numbers: str | None = None
    header_rows: int | None = None
    all_rows: bool = False  # even those that look like totals or notes
    used: Collection[str] | None = None  # the only columns that are read, if not all are
    has_options: bool = True  # False for a command that has none of the above, so that no message offers one
    is_statement: bool = False  # its rows are checked, not run: hidden ones count
    matched: Collection[str] = ()  # those of a statement's needed columns that are compared with the log
    # Where the columns are arguments: those of the parameters, and what makes JSON of a Python object in one.
    parameters: Collection[str] | None = None
    as_argument: Callable[[Any], Any] | None = None
    is_sensitive: Callable[[str], bool] = lambda column: False  # no message may have its cells
    # Found:
    has_semicolons: bool = False  # between its cells, as spreadsheets write where the comma is the decimal mark
    unit: str = "line"  # what a record's place counts
    columns: dict[str, None] = field(default_factory=dict)  # in the file's order, less the ignored
    dropped: set[str] = field(default_factory=set)  # what of `ignored` the file had, with the names of those places
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for option, value, choices in (
            ("--format", self.format, FORMATS),
            ("--hidden-rows", self.hidden_rows, ("run", "skip")),
            ("--quoting", self.quoting, ("csv", "none")),
            ("--numbers", self.numbers, ("stored", "shown")),
        ):
            if value not in (None, *choices):
                raise InputError(f"{option} cannot be {value!r}. Use one of: {', '.join(choices)}.")
        if self.header_rows is not None and (type(self.header_rows) is not int or self.header_rows < 1):
            raise InputError(f"--header-rows cannot be {self.header_rows!r}. Give a whole number, from 1.")
        self.ignored = frozenset(map(self.name_of, self.ignored))
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"There is no text encoding {self.encoding!r}. Give --encoding one such as windows-1252 or gbk."
            ) from None

    @property
    def is_batch(self) -> bool:
        return self.has_options and not self.is_statement

    @property
    def needs_input(self) -> bool:
        """Whether a row must have the column `input`, for lack of a template or of parameters."""
        return self.parameters is None and "input" in self.needed

    def name_of(self, header: str) -> str:
        """The name of a header's column. A parameter's is found with or without underscores."""
        name = column_name(header)
        if not self.parameters or name in self.parameters:
            return name
        joined = name.replace("_", "")
        return next((each for each in self.parameters if each.replace("_", "") == joined), name)

    def shown(self, column: str, cell: str) -> str:
        """A cell, for a message."""
        return quoted(MASK if self.is_sensitive(column) else cell)

    def keeps(self, name: str, place: int | None = None) -> bool:
        """Whether a column is read. `place` is given for a column of a table."""
        if asked := self.ignored & {name, str(place or name)}:
            self.dropped |= asked | {name}
            return False
        if name:
            self.columns[name] = None
        return self.used is None or any(name in (each, each.partition(".")[0]) for each in self.used)

    def option_hint(self, advice: str) -> str:
        """The advice as the end of a message, or nothing if the command lacks the option that it names."""
        return f" {advice}" if self.has_options else ""

    def batch_hint(self, advice: str) -> str:
        """Like `option_hint`, for an option that only a batch has."""
        return f" {advice}" if self.is_batch else ""

    def ignore_hint(self, column: str | int) -> str:
        """The end of a message that says how to leave the column out, or nothing if it is needed."""
        if column in (*self.needed, *(self.parameters or ()), "id", "tenant"):
            return ""
        return self.batch_hint(f"To leave the column out, add {ignore_option(column)}.")


def ignore_option(column: str | int) -> str:
    return f"--ignore-column {column if isinstance(column, int) or column.isidentifier() else quoted(column)}"


def ignored_columns(given: Iterable[str | int] | str) -> frozenset[str]:
    return frozenset(column_name(str(each)) for each in ([given] if isinstance(given, str | int) else given)) - {""}


@dataclass(frozen=True, slots=True)
class Source:
    """A file's bytes and text, which a reader may go through more than once."""

    name: str  # for messages
    path: Path
    suffix: str  # without that of a compression
    reading: Reading

    def open(self) -> io.BufferedReader:
        opened: io.BufferedReader = _UNPACKERS.get(self.path.suffix.lower(), open)(self.path, "rb")
        return opened

    def pieces(self, size: int) -> Iterator[tuple[int, str]]:
        """The text, a line or `size` characters at a time, with the line's number. Every line end is a line feed."""
        with self.open() as binary:
            start = binary.peek(5)
            for signature, (kind, advice, format) in _SIGNATURES.items():
                if start.startswith(signature):
                    hint = self.reading.option_hint(f"Or add --format {format}.") if format else ""
                    raise InputError(f"{self.name} is {kind}, and not text. {advice}{hint}")
            marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
            encoding, line = marked or self.reading.encoding or "UTF-8", 1
            # Bad bytes are kept as half characters, since a strict decoder cannot say on which line they are.
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as file:
                try:
                    while piece := file.readline(size):
                        if _UNDECODED.search(piece) or (line == 1 and "\x00" in piece):
                            raise UnicodeError
                        yield line, piece
                        line += piece.endswith("\n")
                except UnicodeError:
                    raise BadLine(line, self._not_in(encoding, marked is not None)) from None

    def lines(self) -> Iterator[str]:
        for number, line in self.pieces(MAX_ROW_CHARS + 1):
            if number == 1 and line.startswith("```"):
                raise BadLine(number, "it is a Markdown code fence. Delete it, and the one at the end.")
            if len(line) > MAX_ROW_CHARS:
                raise BadLine(number, f"it has more than {MAX_ROW_CHARS:,} characters. Put one row on each line.")
            yield line

    def _not_in(self, encoding: str, is_marked: bool) -> str:
        """The message for text that is not in this encoding."""
        if is_marked:
            return f"the text is not {encoding.removesuffix('-sig').upper()}, as the file's start says. Save it again."
        return (
            f'the text is not {encoding}. Save the original again as UTF-8 (in Excel: Save As, "CSV UTF-8").'
            + self.reading.option_hint(
                "Or name its encoding, as in --encoding windows-1252, gbk, shift_jis or utf-16-le."
            )
        )


def source_name(path: Path) -> str:
    return "Standard input" if str(path) == STANDARD_INPUT else str(path)


@contextmanager
def opened(path: Path, reading: Reading) -> Iterator[Source]:
    """The file, or standard input, as a `Source`. A pipe can be read only once, so it is copied first."""
    name, is_input = source_name(path), str(path) == STANDARD_INPUT
    packing = path.suffix.lower() if path.suffix.lower() in _UNPACKERS else ""
    suffix = (path.with_suffix("") if packing else path).suffix.lower()
    before = None if is_input else path.stat()
    if before and stat.S_ISREG(before.st_mode):
        yield Source(name, path, suffix, reading)
        after = path.stat()
        if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise InputError(f"{path} changed while it was being read. Wait until it is complete, then try again.")
        return
    if before and not stat.S_ISFIFO(before.st_mode):
        raise InputError(f"{path} is a folder or a device. Give the name of a file.")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, f"rows{packing}")
        with nullcontext(sys.stdin.buffer) if is_input else path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        # A program that failed leaves its pipe empty, which must not pass for a night with no rows.
        if not copy.stat().st_size:
            raise InputError(f"{name} is empty. Check the command that writes to it.")
        yield Source(name, copy, suffix or ".jsonl", reading)
