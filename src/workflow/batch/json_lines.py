"""JSON Lines: one object on each line. Its keys follow the header rule; nested values are left exactly as they are."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workflow.batch.cells import GARBLED, BadLine, Record, clean, column_name, quoted, text_lines

# Far deeper than real context, and far from the recursion limit of whatever reads it later.
MAX_ROW_DEPTH = 64
_TOO_DEEP = f"it is nested more than {MAX_ROW_DEPTH} levels deep. Flatten it."


def read_json_lines(path: Path) -> Iterator[Record | BadLine]:
    for line, text in enumerate(text_lines(path), 1):
        text = clean(text)
        if line == 1 and text in ("[", "{"):
            # Said once, since every later line would be wrong for the same reason.
            raise BadLine(line, "it opens JSON that spans lines. Put one object on each line; jq -c '.[]' does so.")
        if text.startswith(("#", "//")):
            yield BadLine(line, "it is a comment, which JSON Lines does not allow. Delete it.")
        elif text:
            try:
                yield Record(line, _values(text))
            except json.JSONDecodeError as error:
                yield BadLine(
                    line, f"it is not JSON ({error.msg}: column {error.colno}). Put one whole object on each line."
                )
            except RecursionError:
                yield BadLine(line, _TOO_DEEP)
            except ValueError as error:
                yield BadLine(line, str(error))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {quoted(key)} appears twice. Remove or rename one.")
        result[key] = value
    return result


_decode = json.JSONDecoder(object_pairs_hook=_object).decode


def _values(text: str) -> dict[str, Any]:
    parsed = _decode(text)
    if not isinstance(parsed, dict):
        raise ValueError('it is not a JSON object. Write each row on its own line, as {"input": "..."}.')
    _check(parsed, MAX_ROW_DEPTH)
    values = _object([(column_name(k), clean(v) if isinstance(v, str) else v) for k, v in parsed.items()])
    return {name: value for name, value in values.items() if value not in (None, "")}


def _check(value: object, levels_left: int) -> None:
    if isinstance(value, str) and GARBLED.search(value):
        raise ValueError(f"{quoted(value)} is garbled: it holds NUL, U+FFFD or half a character. Export it again.")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("it holds NaN or an infinite number. Write null, or put it in quotes.")
    if isinstance(value, dict | list):
        if not levels_left:
            raise ValueError(_TOO_DEEP)
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(member, levels_left - 1)
