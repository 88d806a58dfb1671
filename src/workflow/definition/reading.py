"""Reading a model's JSON as a declared type, with no coercion and no lost digits.

JSON types are checked here against the schema; Pydantic then builds the values and checks the rest.
Its own strict mode would not do: it reads a decimal through a float, and refuses dates behind a validator.
"""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from pydantic import ValidationError

from workflow.common.text import printable
from workflow.definition.schema import REPORT, Node, Schema, branches, is_blank_error

# Far above real data, and well inside the recursion limits of Python and Pydantic.
MAX_ARGUMENT_DEPTH = 64
# Python's own limit for reading an integer. It keeps 1e999999999 from being written out.
MAX_INTEGER_DIGITS = 4_300
# Enough for the model to act on, without filling its context.
MAX_PROBLEMS = 5
MAX_PROBLEM_CHARS = 300

_DATE = re.compile(r"\d{4}-\d\d-\d\d")

Path = tuple[str | int, ...]


class Misfit(ValueError):
    """Valid JSON that is not of the declared type. The message names fields, never values."""

    def __init__(self, path: Path, problem: str, *, wrong_kind: bool = False) -> None:
        super().__init__(_located(path, problem))
        self.path = path
        self.problem = problem
        self.wrong_kind = wrong_kind


class RawReport(dict[str, Any]):
    """The JSON object at a place where the type has a ToolReport."""

    model: Any
    has_typed_data: bool

    def spelling(self, field: str) -> str:
        """The key that a field of the report has in JSON, which may be an alias."""
        alias = self.model.model_fields[field].validation_alias
        return alias if isinstance(alias, str) else field

    def field(self, name: str) -> Any:
        return self.get(self.spelling(name))


def _located(path: Path, problem: str) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in path).removeprefix(".")
    return printable(f"{place or 'top level'}: {problem[:MAX_PROBLEM_CHARS]}")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise Misfit((name,), "is given twice")
        found[name] = value
    return found


def _refuse_constant(name: str) -> None:
    raise Misfit((), "holds a number that is not finite, which JSON does not allow")


_decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_float=Decimal, parse_constant=_refuse_constant)


def decode(text: str) -> Any:
    """Parse JSON, keeping each fraction as a Decimal. Every failure is a ValueError."""
    try:
        return _decoder.decode(text)
    except Misfit:
        raise
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg} (character {error.pos})") from None
    except RecursionError:
        raise ValueError(f"nested more than {MAX_ARGUMENT_DEPTH} deep") from None
    except (ValueError, ArithmeticError):
        raise ValueError("a number is too large") from None


def conform(schema: Schema, node: Node, value: Any, path: Path = ()) -> Any:
    """A copy of a decoded value that Pydantic cannot coerce or round. Raises Misfit."""
    node = schema.resolve(node)
    if options := branches(node):
        return _conform_union(schema, options, value, path)
    kind, given = node.get("type"), type(value)
    if given in (dict, list) and len(path) >= MAX_ARGUMENT_DEPTH:
        raise Misfit(path[:1], f"is nested more than {MAX_ARGUMENT_DEPTH} deep")
    if kind == "object" and given is dict:
        return _conform_object(schema, node, value, path)
    if kind == "array" and given is list:
        item = node.get("items") or node["prefixItems"][0]
        return [conform(schema, item, member, (*path, index)) for index, member in enumerate(value)]
    if "const" in node or "enum" in node:
        choices = node.get("enum") or [node["const"]]
        plain = float(value) if given is Decimal else value
        for choice in choices:
            if choice == plain and isinstance(choice, bool) == (given is bool):
                return choice
        raise Misfit(path, "must be " + " or ".join(map(json.dumps, choices[:20])), wrong_kind=True)
    if given is str and node.get("format") in ("date", "date-time") and not _DATE.match(value):
        # Pydantic would read "20260102" as seconds since 1970.
        raise Misfit(path, f"must be an ISO 8601 {node['format']} (YYYY-MM-DD)")
    if (kind, given) in (("string", str), ("integer", int), ("boolean", bool), ("null", type(None))):
        return value
    if kind == "integer" and given is Decimal and value.adjusted() < MAX_INTEGER_DIGITS and value == int(value):
        return int(value)
    if kind == "number" and given in (int, Decimal):
        if node.get("format") == "decimal":
            return value if given is int else str(value)
        if not math.isfinite(rounded := float(Decimal(value))):
            raise Misfit(path, "is too large")
        return value if given is int else rounded
    raise Misfit(path, f"must be {kind}", wrong_kind=True)


def _conform_union(schema: Schema, options: list[Node], value: Any, path: Path) -> Any:
    misfits = []
    for option in options:
        try:
            return conform(schema, option, value, path)
        except Misfit as misfit:
            misfits.append(misfit)
    # The branch that got furthest is most likely the one that was meant.
    best = max(misfits, key=lambda misfit: (len(misfit.path), not misfit.wrong_kind))
    if not best.wrong_kind:
        raise best
    kinds = dict.fromkeys(misfit.problem.removeprefix("must be ") for misfit in misfits if misfit.path == best.path)
    raise Misfit(best.path, "must be " + " or ".join(kinds), wrong_kind=True)


def _conform_object(schema: Schema, node: Node, value: dict[str, Any], path: Path) -> dict[str, Any]:
    fields = node["properties"]
    result: dict[str, Any] = {}
    if REPORT in node:
        result = report = RawReport()
        report.model = schema.reports[node[REPORT]]
        report.has_typed_data = fields[report.spelling("data")].get("type") != "null"
        if is_blank_error(value.get(error := report.spelling("error"))):
            value = value | {error: None}
    # Tags and names come before the descent, or a recursive union would cost exponential time.
    for name, member in value.items():
        if name in fields and "const" in fields[name]:
            conform(schema, fields[name], member, (*path, name))
    for name in value:
        if name not in fields:
            raise Misfit((*path, name), "is not a known field")
    for name in node.get("required", ()):
        if name not in value:
            raise Misfit((*path, name), "is required")
    for name, member in value.items():
        result[name] = conform(schema, fields[name], member, (*path, name))
    return result


def walk(value: Any) -> Iterator[Any]:
    """A JSON value and everything in it, in order."""
    yield value
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from walk(member)


def explain(error: ValidationError, *, hiding: Any = None) -> str:
    """Pydantic's findings in a line. A finding that quotes a value out of `hiding` is cut to its kind."""
    problems = []
    for found in error.errors(include_url=False)[:MAX_PROBLEMS]:
        problem = found["msg"]
        if hiding is not None:
            # A very short value turns up in any sentence by chance, so it counts only in its own field.
            values = [str(value) for value in walk(hiding) if isinstance(value, str | int | float)]
            suspects = [value for value in values if len(value) > 3]
            if found["type"] in ("value_error", "assertion_error"):
                suspects.append(str(found["input"]))
            if found["type"] == "uuid_parsing" or any(value.casefold() in problem.casefold() for value in suspects):
                problem = f"is not valid ({found['type'].replace('_', ' ')})"
        problems.append(_located(found["loc"], problem))
    return "; ".join(problems)
