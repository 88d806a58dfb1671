"""What every input format shares: the one spelling of a header and of a cell, and how a bad line is told."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from workflow.common.text import dumps, folded_name

# Above any model's context window. It bounds the memory that one line, or one unclosed quote, can take.
MAX_ROW_CHARS = 16_000_000

GARBLED = re.compile("[\x00\ud800-\udfff]")
# Banks put a reference among other words and in capitals, and an idempotency key adds a number to it.
AN_OPERATION_ID = re.compile(r"op_[0-9a-f]{32}(?![0-9a-f])")
# A statement keeps such a stored number as a number, since its text could be read as thousands.
LIKE_THOUSANDS = re.compile(r"-?[0-9]{1,3}\.[0-9]{3}")
# Enough for the widest export that people know by heart, and still a short message.
_MAX_COLUMNS_SHOWN = 40
_INVISIBLE = "\ufeff\u200b"


class BadLine(Exception):
    """A fault in one line. A reader yields it to carry on with the next line, or raises it if it cannot.

    `values` are the row's, if it is known which column each belongs to.
    """

    def __init__(self, line: int, cause: str, values: dict[str, Any] | None = None) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line, self.cause, self.values = line, cause, values or {}
        self.spoils_file = False  # skipping the line would not do
        self.may_be_work = False  # skipping it might drop work that is wanted, and so is not advised


@dataclass(frozen=True, slots=True)
class Record:
    """One row's values by column name, without the empty ones."""

    line: int
    values: dict[str, Any]
    unformatted: dict[str, Any] | None = None  # a workbook's, with every stored digit of its numbers
    other_reading: dict[str, Any] | None = None  # as the other choice of `numbers` has it, if a format adds text
    named: Collection[str] | None = None  # an object's keys, the empty ones too; a table's are its header's


class WrittenNumber(float):
    """A fraction in JSON text, with all its digits as they were written."""

    def __init__(self, text: str) -> None:
        self.text = text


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


def cell_of(values: Mapping[str, Any], column: str) -> Any:
    """A column's value, or None. In JSON, a name such as metadata.reference reaches into an object."""
    if column in values or "." not in column:
        return values.get(column)
    found: Any = values
    for name in column.split("."):
        members = found.items() if isinstance(found, dict) else ()
        found = next((value for key, value in members if column_name(key) == name), None)
    return found


def listed_columns(names: Collection[str]) -> str:
    more = len(names) - _MAX_COLUMNS_SHOWN
    return ", ".join(map(quoted, list(names)[:_MAX_COLUMNS_SHOWN])) + (f" and {more:,} more" if more > 0 else "")


def nearest_hint(name: str, names: Collection[str]) -> str:
    """The end of a message that names the column which was probably meant, if any is close."""
    by_last_part = {each.rpartition(".")[2]: each for each in names}
    close = get_close_matches(name.rpartition(".")[2], by_last_part, n=1)
    return f" The nearest to {quoted(name)} is {quoted(by_last_part[close[0]])}." if close else ""
