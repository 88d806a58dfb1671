"""Short texts that change when a tool's old operations could look new."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from workflow.definition.schema import Node, branches, reference
from workflow.ledger.identity import WITHIN_A_TASK, Keying, fingerprint

# Formats whose values have the same canonical form as plain text.
_PLAIN_FORMATS = (None, "password", "email", "hostname")


def shapes_of(schema: Node, slots: Mapping[str, str]) -> dict[str, str]:
    """By parameter. `slots` gives each one's name in the schema."""
    return {name: _shape(schema["properties"][slot], schema.get("$defs", {}), {}) for name, slot in slots.items()}


def keying_of(
    shapes: Mapping[str, str],
    description: str,
    scope: str | None,
    key_names: tuple[str, ...],
    key_function: Callable[..., Any] | None,
    validators: Sequence[object],
) -> Keying:
    def typed(names: Iterable[str]) -> str:
        return ", ".join(f"{name}: {shapes[name]}" for name in dict.fromkeys(names))

    everything, source = typed(sorted(shapes)), None
    if key_function:
        key, source = "function", fingerprint([_instructions(_code_of(key_function)), everything], 16)
    else:
        key = f"key({typed(key_names)})" if key_names else f"arguments({everything})"
    if validators:
        source = fingerprint([source, validators], 16)
    return Keying(key + (WITHIN_A_TASK if scope else " per tenant"), fingerprint([description, everything], 16), source)


def _code_of(given: Any) -> object:
    function = inspect.unwrap(getattr(given, "func", given))
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def validators_in(schema: object) -> Iterator[object]:
    """The code of the user's validators in one of Pydantic's core schemas. Each may rewrite a key."""
    if isinstance(schema, dict):
        if schema.get("type") in ("no-info", "with-info") and callable(given := schema.get("function")):
            module = getattr(getattr(given, "func", given), "__module__", None) or ""
            if not module.startswith("pydantic"):
                yield _instructions(_code_of(given))
        schema = [member for name, member in schema.items() if name != "default"]
    if isinstance(schema, list | tuple):
        for member in schema:
            yield from validators_in(member)


def _instructions(code: object) -> object:
    """What a function does, less the names of its variables."""
    if isinstance(code, CodeType):
        return [code.co_code, code.co_names, [_instructions(constant) for constant in code.co_consts]]
    # A set's order differs between processes.
    return sorted(map(ascii, code)) if isinstance(code, frozenset) else ascii(code)


def _shape(node: Node, definitions: dict[str, Node], known: dict[str, str]) -> str:
    """A type, as far as the canonical form can tell types apart."""
    if "$ref" in node:
        if (name := reference(node)) not in known:
            known[name] = "recursive"
            known[name] = _shape(definitions[name], definitions, known)
        return known[name]
    if options := branches(node):
        return "|".join(sorted({_shape(option, definitions, known) for option in options} - {"null"}))
    kind = node.get("type", "enum")
    if kind == "object":
        fields = {name: _shape(field, definitions, known) for name, field in sorted(node["properties"].items())}
        return f"object {fingerprint(fields, 8)}"
    if kind == "array":
        item = _shape(node.get("items") or node["prefixItems"][0], definitions, known)
        return f"{'set' if node.get('uniqueItems') else 'list'}[{item}]"
    if kind in ("integer", "number") or node.get("format") == "decimal":
        return "number"
    return str(kind if node.get("format") in _PLAIN_FORMATS else node["format"])
