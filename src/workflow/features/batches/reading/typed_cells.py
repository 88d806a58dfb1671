"""A cell as a value of a parameter's type. Nothing is guessed: a cell that could be read in two ways is refused.

A typed value, from JSON, Parquet or Python, is read as its text would be, so that every format gives one result.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from workflow.common.text import dumps
from workflow.definition.reading import MAX_INTEGER_DIGITS, conform, decode
from workflow.definition.schema import Node, Schema, branches
from workflow.features.batches.reading.cells import WrittenNumber

# A float keeps this many significant digits of whatever it was made from.
_FLOAT_DIGITS = 15
_NUMBER = re.compile(rf"[-+]?(?=\.?[0-9])[0-9]{{0,{MAX_INTEGER_DIGITS}}}(\.[0-9]+)?")
_EXPONENT = re.compile(r"[eE][-+]?[0-9]{1,3}$")
_LONG_EXPONENT = re.compile(r"[eE][-+]?[0-9]{4}")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_TIME = r"[0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,6}0*)?)?(Z|[-+][0-9]{2}(:?[0-9]{2})?)?"
MOMENT = re.compile(rf"[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}([T ]{_TIME})?")
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_CHOICES_SHOWN = 20


class Unfit(ValueError):
    """A cell that is not of the type. The message says what it must be, and never has the value."""


def typed(schema: Schema, node: Node, cell: Any, *, has_decimal_commas: bool = False) -> Any:
    """The JSON value of a filled cell. Raises Unfit."""
    found, wanted = [], []
    for option in options_of(schema, node):
        if option.get("type") != "null":
            try:
                found.append(_typed(schema, option, cell, has_decimal_commas))
            except Unfit as unfit:
                wanted.append(str(unfit))
    if not found:
        raise Unfit(", or ".join(dict.fromkeys(wanted)) or "empty")
    if any(each != found[0] or isinstance(each, bool) != isinstance(found[0], bool) for each in found):
        raise Unfit("of only one of its parameter's types, but it fits several. Give that parameter one type")
    return found[0]


def options_of(schema: Schema, node: Node) -> list[Node]:
    """The alternatives of a union, at any depth. Any other type is its only one."""
    node = schema.resolve(node)
    return [each for branch in branches(node) for each in options_of(schema, branch)] or [node]


def _typed(schema: Schema, node: Node, cell: Any, has_decimal_commas: bool) -> Any:
    kind, format = node.get("type"), node.get("format")
    if kind in ("array", "object"):
        return _structure(schema, node, cell)
    if "const" in node or "enum" in node:
        return _choice(node.get("enum") or [node["const"]], cell)
    if kind == "boolean":
        return _truth(cell)
    if kind == "integer":
        return _whole(cell)
    if format == "decimal":
        return f"{_exact(cell, has_decimal_commas):f}"
    if kind == "number":
        return _float(cell, has_decimal_commas)
    if format in _FORMATS:
        read, wanted = _FORMATS[format]
        with suppress(ValueError):
            if isinstance(cell, str) and (text := read(cell)):
                return text
        raise Unfit(wanted)
    if isinstance(cell, str):
        return cell
    # Whether 1.1 was 1.10, or true was TRUE, can no longer be told. One gap makes pandas write 7 as 7.0.
    if type(cell) is int or (isinstance(cell, float) and re.fullmatch(r"-?[0-9]+\.0", getattr(cell, "text", ""))):
        return str(_whole(cell))
    raise Unfit("text. Put it in quotes, or make its column one of text")


def _exact(cell: Any, has_decimal_commas: bool = False, wanted: str = "a plain number, such as 1234.50") -> Decimal:
    if isinstance(cell, WrittenNumber):
        cell = f"{Decimal(cell.text):f}" if not _LONG_EXPONENT.search(cell.text) else None
    if isinstance(cell, float):
        if float(f"{cell:.{_FLOAT_DIGITS}g}") != cell or abs(cell) >= 2**53:
            raise Unfit(f"exact, but it is a float of over {_FLOAT_DIGITS} digits. Round it, or give it as text")
        return Decimal(repr(cell))
    if not (type(cell) is int or (isinstance(cell, str) and _NUMBER.fullmatch(cell))):
        raise Unfit(wanted)
    if has_decimal_commas and _THOUSANDS.fullmatch(str(cell)):
        raise Unfit("written so that its point cannot mark thousands: as 1234, or as 1.2340")
    return Decimal(cell)


def _whole(cell: Any) -> int:
    wanted = "a whole number in plain digits, such as 1234"
    number = _exact(cell, wanted=wanted)
    if number != int(number) or (isinstance(cell, str) and _THOUSANDS.fullmatch(cell)):  # 1.000 may be a thousand
        raise Unfit(wanted)
    return int(number)


def _float(cell: Any, has_decimal_commas: bool) -> float:
    if isinstance(cell, float):
        return float(cell)
    digits, scaled = _EXPONENT.subn("", cell) if isinstance(cell, str) else (cell, 0)
    exact = _exact(digits, has_decimal_commas and not scaled)
    if not math.isfinite(number := float(cell if scaled else exact)):
        raise Unfit("a number that a float can hold")
    return number


def _truth(cell: Any) -> bool:
    if (text := (cell if isinstance(cell, str) else dumps(cell)).lower()) not in _TRUTHS:
        raise Unfit("true or false")
    return _TRUTHS[text]


def _choice(choices: list[Any], cell: Any) -> Any:
    if isinstance(cell, str) and cell in choices:
        return cell
    for choice in choices:
        with suppress(Unfit):
            if isinstance(choice, str):
                is_it = type(cell) is int and str(cell) == choice
            elif isinstance(choice, bool):
                is_it = _truth(cell) is choice
            else:
                is_it = choice is not None and _exact(cell) == Decimal(str(choice))
            if is_it:
                return choice
    raise Unfit(" or ".join(map(dumps, choices[:_CHOICES_SHOWN])) + " or the like" * (len(choices) > _CHOICES_SHOWN))


def _structure(schema: Schema, node: Node, cell: Any) -> Any:
    """A list or an object. What is in it has JSON's own types, which must be the declared ones."""
    wanted = "a JSON list, such as [1, 2]" if node["type"] == "array" else 'a JSON object, such as {"name": "Ann"}'
    try:
        value = decode(cell) if isinstance(cell, str) else _with_decimals(cell)
    except ValueError:
        raise Unfit(wanted) from None
    if not isinstance(value, list if node["type"] == "array" else dict):
        raise Unfit(wanted)
    try:
        return conform(schema, node, value)
    except ValueError as misfit:
        raise Unfit(f"JSON that fits its type ({misfit})") from None


def _with_decimals(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_decimals(member) for name, member in value.items()}
    if isinstance(value, list):
        return list(map(_with_decimals, value))
    return Decimal(getattr(value, "text", repr(value))) if isinstance(value, float) else value


def _moment(text: str) -> str | None:
    return datetime.fromisoformat(text).isoformat() if MOMENT.fullmatch(text) else None


def _day(text: str) -> str | None:
    """A date. Data frames and databases write one as its midnight."""
    day, _, clock = (_moment(text) or "").partition("T")
    return day if clock == "00:00:00" else None


_FORMATS: dict[str | None, tuple[Callable[[str], str | None], str]] = {
    "date": (_day, "a date, written as 2026-03-04"),
    "date-time": (_moment, "a date and time, written as 2026-03-04 09:30:00, with or without a zone"),
    "time": (
        lambda text: time.fromisoformat(text).isoformat() if re.fullmatch(_TIME, text) else None,
        "a time, written as 09:30:00",
    ),
    "duration": (lambda text: text if re.match("-?P", text) else None, "an ISO 8601 duration, such as PT90M"),
    "uuid": (lambda text: str(UUID(text)), "a UUID"),
}
