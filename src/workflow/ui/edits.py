"""The form in which an approver changes a call's arguments. A value with anything masked in it has no field."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any, Literal, NamedTuple

from workflow.common.errors import InputError
from workflow.common.text import Json, dumps, keeps_its_digits, loads
from workflow.ui.formats import spaced, visible
from workflow.ui.forms import Typed

MAX_FIELDS = 200
MAX_EDITED_CHARS = 100_000
_PREFIX = "value"
# No separator of thousands, since 1.000 and 1,000 each mean one in some countries and a thousand in others.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")

Kind = Literal["text", "lines", "number", "flag", "json", "locked"]


class Field(NamedTuple):
    """One value of the arguments."""

    name: str  # in the form; made of positions, since a key is the model's text
    path: tuple[str | int, ...]  # as it may be shown
    kind: Kind
    text: str  # as the browser is given it

    @property
    def label(self) -> str:
        return " › ".join(str(part + 1) if isinstance(part, int) else part for part in self.path)


def fields_of(values: Any, shown_json: str | None) -> list[Field]:
    """The fields for a call's real `values`, whose masked form is `shown_json`. Empty if there can be no form."""
    if not (isinstance(values, dict) and shown_json and len(shown_json) <= MAX_EDITED_CHARS):
        return []
    fields = list(islice(_fields(values, loads(shown_json), _PREFIX, ()), MAX_FIELDS + 1))
    return fields if len(fields) <= MAX_FIELDS and any(field.kind != "locked" for field in fields) else []


def _fields(value: Any, shown: Any, name: str, path: tuple[str | int, ...]) -> Iterator[Field]:
    if isinstance(value, dict) and isinstance(shown, dict) and len(value) == len(shown) and (value or not path):
        for place, (key, shown_key) in enumerate(zip(value, shown, strict=True)):
            if key == shown_key:
                yield from _fields(value[key], shown[key], f"{name}-{place}", (*path, key))
            else:
                yield Field(name, (*path, shown_key), "locked", _text(shown[shown_key]))
    elif dumps(value) == dumps(shown):
        yield Field(name, path, _kind(value), _text(value))
    elif isinstance(value, list) and isinstance(shown, list) and len(value) == len(shown):
        for place, (each, shown_each) in enumerate(zip(value, shown, strict=True)):
            yield from _fields(each, shown_each, f"{name}-{place}", (*path, place))
    else:
        yield Field(name, path, "locked", _text(shown))


def _is_text(value: Any) -> bool:
    """A string with characters that a page spells out is edited as JSON, in which their spelling stands for them."""
    return isinstance(value, str) and visible(value) == value


def _kind(value: Any) -> Kind:
    if _is_text(value):
        return "lines" if "\n" in value or len(value) > 80 else "text"
    return "flag" if isinstance(value, bool) else "number" if isinstance(value, int | float) else "json"


def _text(value: Any) -> str:
    return str(visible(value if _is_text(value) else spaced(dumps(value))))


def has_edits(fields: Sequence[Field], typed: Typed) -> bool:
    """Whether the form holds any value but those that these fields were given."""
    shown = {field.name: field.text for field in fields if field.kind != "locked"}
    return any(name.startswith(_PREFIX) and shown.get(name) != text for name, text in typed.items())


def edited(values: Json, fields: Sequence[Field], typed: Typed) -> Json:
    """The arguments that the form changes, each whole, with its masked parts as they were. Raises InputError."""
    editable, changes = {field.name: field for field in fields if field.kind != "locked"}, Json()
    for name, text in typed.items():
        if not name.startswith(_PREFIX):
            continue
        if (field := editable.get(name)) is None:
            raise InputError("The form has a value that cannot be changed. Check the values below.")
        if text != field.text:
            first = str(field.path[0])
            changes.setdefault(first, deepcopy(values[first]))
            holder: Any = changes
            for part in field.path[:-1]:
                holder = holder[part]
            holder[field.path[-1]] = _parsed(field, text)
    return changes


def _parsed(field: Field, text: str) -> Any:
    if field.kind in ("text", "lines"):
        return text
    if field.kind == "number" and not _NUMBER.fullmatch(text.strip()):
        raise InputError(f"{field.label} must be a number in digits, such as 1200 or 12.5, with no comma or unit.")
    if _THOUSANDS.fullmatch(text.strip()):
        raise InputError(f"{field.label} could mean a fraction or thousands. Leave out the point, or add a last 0.")
    try:
        value = loads(text)
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise InputError(f'{field.label} is not JSON: {cause}. Write a value such as "a text", 5 or [1, 2].') from None
    if not keeps_its_digits(text):
        raise InputError(f"{field.label} has more digits than an edit keeps. Round it to 15.")
    return value
