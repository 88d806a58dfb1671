"""What is masked beside the fields that a tool names."""

import re
from collections.abc import Iterable

from workflow.common.errors import DefinitionError
from workflow.definition.schema import Schema

_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}


def mask_patterns(given: object) -> tuple[str, ...]:
    """As text with inline flags, since each task stores them, so that a command with no app can mask as well."""
    if isinstance(given, str | re.Pattern):
        given = [given]
    if not isinstance(given, Iterable):
        raise DefinitionError(f"mask is a {type(given).__name__}. Give a list of regular expressions.")
    return tuple(map(_pattern, given))


def secret_fields(schema: Schema) -> set[str]:
    """The fields whose type is one of Pydantic's secrets, such as SecretStr."""
    return {
        name
        for node in schema.reachable(schema.root)
        for name, field in node.get("properties", {}).items()
        if any(each.get("writeOnly") for each in (field, field.get("items", {}), *field.get("anyOf", ())))
    }


def _pattern(given: object) -> str:
    if isinstance(given, re.Pattern) and isinstance(given.pattern, str):
        flags = "".join(letter for letter, flag in _FLAGS.items() if given.flags & flag)
        given = f"(?{flags}){given.pattern}" if flags else given.pattern
    if not isinstance(given, str):
        raise DefinitionError(f"mask holds a {type(given).__name__}. Give regular expressions as text.")
    try:
        matches_nothing = re.fullmatch(given, "")
    except (re.error, OverflowError, RecursionError) as error:
        raise DefinitionError(f"mask holds {given!r}, which is not a regular expression ({error}). Mend it.") from None
    if matches_nothing:
        raise DefinitionError(f"mask holds {given!r}, which matches empty text. Make it match a whole value.")
    return given
