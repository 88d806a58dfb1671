"""A short text that changes when a tool's old operations could look new."""

import ast
import inspect
import linecache
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from workflow.core.errors import DefinitionError
from workflow.definition.parameters import Parameters
from workflow.definition.schema import Node, branches, reference
from workflow.ledger.identity import fingerprint

# Formats whose values have the same canonical form as plain text.
_PLAIN_FORMATS = (None, "password", "email", "hostname")
# Parts of a syntax tree that do not bear on the value computed.
_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "annotation", "returns")

Function = ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef


def key_signature(
    parameters: Parameters, scope: str | None, key_names: tuple[str, ...], key_function: Callable[..., Any] | None
) -> str:
    schema = parameters.schema.generate(by_alias=False)

    def typed(names: Iterable[str]) -> str:
        nodes = {name: schema["properties"][parameters.slots[name]] for name in names}
        return ", ".join(f"{name}: {_shape(node, schema.get('$defs', {}), {})}" for name, node in nodes.items())

    if key_function:
        body = _body(key_function)
        nodes = [node for statement in body for node in ast.walk(statement)]
        words = {node.id for node in nodes if isinstance(node, ast.Name)}
        words |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        used = sorted(words.intersection(parameters.names)) or sorted(parameters.names)
        key = f"function {fingerprint(_syntax(body), 16)}({typed(used)})"
    else:
        key = f"key({typed(key_names)})" if key_names else f"arguments({typed(sorted(parameters.names))})"
    return f"{key} per {scope or 'tenant'}"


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


def _body(function: Callable[..., Any]) -> list[ast.AST]:
    """The function's statements and defaults. Its name, docstring and unused parameters may change freely."""
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    node = None
    if code:
        linecache.checkcache(code.co_filename)
        node = _find(ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__))), code)
    if node is None:
        raise DefinitionError(
            "the source of the key function cannot be read, so a change to it would go unnoticed. "
            "Write it as a def or a lambda in a file, or give the names of arguments as the key."
        )
    defaults = [default for default in (*node.args.defaults, *node.args.kw_defaults) if default]
    if isinstance(node, ast.Lambda):
        return [*defaults, ast.Return(node.body)]
    return [*defaults, *node.body[ast.get_docstring(node) is not None :]]


def _find(tree: ast.AST, code: CodeType) -> Function | None:
    # Several lambdas can share a line. The right one is the innermost whose body holds all the instructions.
    starts = [
        (line, column)
        for line, end_line, column, end_column in code.co_positions()
        if line and column is not None and (line, column) != (end_line, end_column)
    ]
    found: Function | None = None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            if min(part.lineno for part in (node, *node.decorator_list)) == code.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
            first, last = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            inside = all(first <= start < last for start in starts)
            if inside and (not starts or max(starts) >= (node.body.lineno, node.body.col_offset)):
                found = node
    return found


def _syntax(node: Any) -> Any:
    """A syntax tree as plain data. Empty fields are left out, because each Python version adds some."""
    if isinstance(node, list):
        return [_syntax(member) for member in node]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        # Some versions of Python pad an f-string with empty texts.
        return ["f", [_syntax(part) for part in node.values if not isinstance(part, ast.Constant) or part.value]]
    if isinstance(node, ast.AST):
        fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
        return [type(node).__name__, {name: _syntax(value) for name, value in fields if value not in (None, [])}]
    return node
