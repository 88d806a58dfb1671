"""What every input format shares: the one spelling of a header and of a cell, and how a bad line is told."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workflow.core.spreadsheet import folded_name
from workflow.core.text import dumps

# Above any model's context window. It bounds the memory that one line, or one unclosed quote, can take.
MAX_ROW_CHARS = 16_000_000

GARBLED = re.compile("[\x00\ud800-\udfff\ufffd]")
_INVISIBLE = "\ufeff\u200b"


class BadLine(Exception):
    """A fault in one line. A reader yields it to carry on with the next line, or raises it if it cannot."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")
        self.line = line


@dataclass(frozen=True, slots=True)
class Record:
    """One row's values by column name, without the empty ones."""

    line: int
    values: dict[str, Any]


def clean(text: str) -> str:
    """Undo what saving a file may do to a cell: other line ends, and blanks around it."""
    return text.replace("\r\n", "\n").replace("\r", "\n").strip().strip(_INVISIBLE).strip()


def column_name(header: str) -> str:
    return folded_name(clean(header))


def as_text(value: object) -> str:
    """A JSON value as a cell would spell it."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else dumps(value)


def quoted(text: str) -> str:
    """A user's value, short and harmless enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def text_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, whatever its line ends."""
    # Bad bytes become U+FFFD, which is refused with the line's number; a strict decoder knows only an offset.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
            if GARBLED.search(line):
                cause = "holds a NUL" if "\x00" in line else "was garbled earlier"
                raise BadLine(
                    number,
                    f"the text is not UTF-8, or {cause}. Save the original again as UTF-8 "
                    '(in Excel: Save As, "CSV UTF-8" or "Excel Workbook").',
                )
            if number == 1 and line.startswith("```"):
                raise BadLine(number, "it is a Markdown code fence. Delete it, and the one at the end.")
            if len(line) > MAX_ROW_CHARS:
                raise BadLine(number, f"it has more than {MAX_ROW_CHARS:,} characters. Put one row on each line.")
            yield line
