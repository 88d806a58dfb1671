"""JSON and text that both databases store, whatever a model or a tool put in them."""

import json
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

Json = dict[str, Any]

# Postgres refuses NUL in text, and UTF-8 has no form for a lone surrogate.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Spreadsheets skip leading blanks, and East Asian editions take the full-width signs too.
_FORMULA = re.compile(r"[\t\n]|[\s\ufeff\u200b]*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")

# Long enough for any real id, and short enough for a Postgres index entry at four bytes a character.
MAX_NAME_CHARS = 256
# LiteLLM's proxy packs its routing into a response's id. As ASCII, this many still fit an index entry.
MAX_RESPONSE_ID_CHARS = 2000
# Far above real data, and low enough that every JSON reader of the log copes.
MAX_DEPTH = 100
MAX_MESSAGE_CHARS = 2000
# Costs are rounded to this, so that adding floats leaves no tail of digits.
COST_DIGITS = 10
# Stands in place of a sensitive value.
MASK = "***"
_NESTS = (dict, list, tuple)

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


def _escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def storable(text: str) -> str:
    """Spell NUL and lone surrogates as JSON escapes."""
    if text.isascii() and "\x00" not in text:
        return text
    return _UNSTORABLE.sub(_escape, text)


def printable(text: str) -> str:
    """Spell out whatever could drive a terminal, except tabs and line feeds. Compact JSON keeps its meaning."""
    return _CONTROLS.sub(_escape, text)


def dumps(value: object) -> str:
    """Compact JSON in which Chinese stays readable."""
    return storable(_encode(value))


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError("a number is not finite")
    return value


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode


def loads(text: str) -> Any:
    """Parse strict JSON. Every failure is a ValueError."""
    try:
        return _decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def keeps_its_digits(text: str) -> bool:
    """Whether each number in valid JSON has the same value once it is parsed and written again."""
    try:
        return bool(json.loads(text, parse_float=Decimal) == json.loads(_encode(loads(text)), parse_float=Decimal))
    except ArithmeticError:  # an exponent that is too long even for a Decimal
        return False


def too_deep(value: object, text: str) -> bool:
    """Whether `value`, whose JSON form is `text`, is nested past MAX_DEPTH."""
    if text.count("{") + text.count("[") <= MAX_DEPTH:
        return False
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, _NESTS)]
        if not containers:
            return False
        level = [child for container in containers for child in container]
    return True


def is_name(value: object) -> bool:
    """Whether the value can serve, unchanged, as an id in an indexed column."""
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARS and not _UNSTORABLE.search(value)


def label(value: object) -> str | None:
    """Fit an outside value into an indexed column. The step's content keeps the exact form."""
    return storable(value[:MAX_NAME_CHARS]) if isinstance(value, str) else None


def response_label(value: object) -> str | None:
    """Like `label`, for an id that has to be sent back whole."""
    is_plain = isinstance(value, str) and value.isascii() and value.isprintable()
    return str(value)[:MAX_RESPONSE_ID_CHARS] if is_plain else label(value)


def brief(message: object) -> str:
    """A message, cut to a length and a form that can be stored."""
    return storable(str(message)[:MAX_MESSAGE_CHARS])


def dollars(amount: float) -> str:
    """An amount for people: to the cent, and below a dollar to as many places as a single response needs."""
    if amount >= 1 or amount == 0:
        return f"${amount:,.2f}"
    whole, _, fraction = f"{max(amount, 1e-6):.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def folded_name(name: str) -> str:
    """A name in the form that is compared: `Order ID`, `order-id` and `ORDER_ID` are all `order_id`."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).lower())


def csv_cell(value: object) -> str:
    """The text to hand to a CSV writer.

    None is empty, a string is itself, and anything else is compact JSON. Line breaks become line feeds, and other
    control characters are spelled out. Text that could start a formula gains a leading apostrophe; a plain negative
    number does not.
    """
    if value is None:
        return ""
    text = printable((value if isinstance(value, str) else dumps(value)).replace("\r\n", "\n"))
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
