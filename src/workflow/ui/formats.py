"""How values are written on the page."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from itertools import dropwhile

from markupsafe import Markup

from workflow.audit.excerpts import EXCERPT_CHARS, PREVIEW_CHARS
from workflow.common.text import printable, storable

# Direction marks and characters of no width. The two joiners stay, since scripts and emoji need them.
_UNSEEN = re.compile("[\u061c\u200b\u200e\u200f\u2060-\u2064\ufeff\U000e0000-\U000e007f]")
_STRING_OR_SEPARATOR = re.compile(r'("(?:[^"\\]|\\.?)*+"?)|([,:])(?! )')
_STRING_BODY = re.compile(r'(")((?:[^"\\]|\\.?)*+)("?)')
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]")
_PREVIEWED = re.compile(
    r'\{"(?:answer|input)":(?:"(?P<text>(?:[^"\\]|\\.?)*+)(?P<end>"?)'
    r'|(?P<value>.*?)(?:\}|,"(?:context|metadata|instructions)":.*)?$)',
    re.DOTALL,
)
_FRAME = re.compile(r'  File ".*", line \d')
# An exception group is drawn in a frame.
_GROUP_MARGIN, _GROUP_RULE = re.compile(r"^ +\| "), re.compile(r" +\+[-+ ]")
# A string's first characters, with no escape cut in two.
_STRING_START = re.compile(rf"(?:\\u.{{4}}|\\.|.){{0,{EXCERPT_CHARS}}}", re.DOTALL)
_MAX_ARGUMENTS_CHARS = 10 * EXCERPT_CHARS
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def visible(value: object) -> object:
    """The value with unseen characters spelled out. Every value in a template passes here before it is escaped."""
    if value is None:
        return ""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return _UNSEEN.sub(lambda found: json.dumps(found[0])[1:-1], printable(value))


def spaced(json_text: str) -> str:
    """JSON with a space after each separator. It is not parsed, so numbers keep their digits and it may be cut."""
    return _STRING_OR_SEPARATOR.sub(lambda found: found[1] or f"{found[2]} ", json_text)


def isolated(text: str) -> Markup:
    """JSON in which each string has its own direction, so that Hebrew or Arabic does not reorder what is around it."""
    pieces = _STRING_BODY.split(str(visible(text)))
    return Markup().join(
        Markup("<bdi>{}</bdi>").format(piece) if place % 4 == 2 and _RIGHT_TO_LEFT.search(piece) else piece
        for place, piece in enumerate(pieces)
    )


def preview(content: str) -> Markup:
    """The start of a submission or an answer, without its wrapping or its escapes."""
    found = _PREVIEWED.match(content[:PREVIEW_CHARS])
    if found and found["text"] is not None:
        return Markup.escape(f"{visible(_unescaped(found['text']))}{'' if found['end'] else '…'}")
    return brief(found["value"] if found else content, is_cut=len(content) > PREVIEW_CHARS)


def brief(json_text: str, *, is_cut: bool = False) -> Markup:
    """JSON for a glance, on one line."""
    pieces = _STRING_BODY.split(spaced(json_text[:PREVIEW_CHARS]))
    shown = (
        Markup("<bdi>{}</bdi>").format(visible(_unescaped(piece))) if place % 4 == 2 else str(visible(piece))
        for place, piece in enumerate(pieces)
    )
    return Markup().join(shown) + "…" * (is_cut or len(json_text) > PREVIEW_CHARS)


def shortened(json_text: str) -> str:
    """JSON in which each long string is cut by itself, so that a long note cannot hide the amount after it."""

    def cut(found: re.Match[str]) -> str:
        start = next(_STRING_START.finditer(found[2]))[0]
        return found[0] if start == found[2] else f'"{start}…"'

    return _STRING_BODY.sub(cut, json_text)[:_MAX_ARGUMENTS_CHARS]


def named_values(json_text: str) -> list[tuple[str, str]]:
    """The entries of a JSON object, with text as it is. Empty for anything else. A number keeps its digits."""
    with suppress(ValueError, ArithmeticError, RecursionError):
        value = json.loads(json_text, parse_float=Decimal)
        if isinstance(value, dict):
            return [(name, _as_text(each)) for name, each in value.items()]
    return []


def _as_text(value: object) -> str:
    if isinstance(value, Decimal) or (isinstance(value, str) and value.strip()):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=float)


def _unescaped(body: str) -> str:
    """The inside of a JSON string, which may have been cut in the middle of an escape."""
    for end in range(len(body), max(len(body) - 6, -1), -1):
        with suppress(ValueError):
            return " ".join(storable(json.loads(f'"{body[:end]}"', strict=False)).split())
    return body


def raised(trace: str) -> str:
    """The type and message that end a traceback."""
    lines = [_GROUP_MARGIN.sub("", line) for line in trace.splitlines() if not _GROUP_RULE.match(line)]
    last_frame = max((place for place, line in enumerate(lines) if _FRAME.match(line)), default=0)
    return "\n".join(dropwhile(lambda line: line.startswith("  "), lines[last_frame:]))


def number(value: int) -> str:
    return f"{value:,}"


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.{1 if seconds < 10 else 0}f} s"


def moment(at: float | str | datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    """A time as text, in UTC as in the terminal and the views."""
    if isinstance(at, str):
        at = datetime.fromisoformat(at)
    return (at if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)).strftime(pattern)
