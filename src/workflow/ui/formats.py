"""How values are written on the page."""

import json
import re
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from markupsafe import Markup

from workflow.core.text import printable

# Direction marks and characters of no width. The two joiners stay, since scripts and emoji need them.
_UNSEEN = re.compile("[\u061c\u200b\u200e\u200f\u2060-\u2064\ufeff\U000e0000-\U000e007f]")
_STRING_OR_SEPARATOR = re.compile(r'("(?:[^"\\]|\\.?)*+"?)|([,:])(?! )')
_PREVIEWED = re.compile(
    r'^\{"(?:answer|input)":("?)(.*?)(?:\1\}|\1,"(?:context|metadata|instructions)":.*)?$', re.DOTALL
)
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def harmless(value: object) -> object:
    """Every value in a template passes through here before it is escaped."""
    if value is None:
        return ""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return _UNSEEN.sub(lambda found: json.dumps(found[0])[1:-1], printable(value))


def spaced(json_text: str) -> str:
    """Not parsed, so that a number keeps its digits, and text that was cut short can be read too."""
    return _STRING_OR_SEPARATOR.sub(lambda found: found[1] or f"{found[2]} ", json_text)


def preview(content: str) -> str:
    """The start of a submission or an answer, without its wrapping."""
    found = _PREVIEWED.match(content)
    return (found[2] if found[1] else spaced(found[2])) if found else content


def number(value: int) -> str:
    return f"{value:,}"


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.{1 if seconds < 10 else 0}f} s"


def moment(at: float | str | datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    """In UTC, as in the terminal and the views."""
    if isinstance(at, str):
        at = datetime.fromisoformat(at)
    return (at if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)).strftime(pattern)


def task_url(id: str, **parameters: object) -> str:
    # A browser takes these two for folders, however they are spelled.
    if id in (".", ".."):
        return url("/tasks/", id=id, **parameters)
    return url(f"/tasks/{quote(id, safe='')}", **parameters)


def url(path: str, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value})
    return f"{path}?{query}" if query else path
