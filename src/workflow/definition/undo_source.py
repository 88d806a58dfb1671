"""Tells from an undo's source whether it is sure to fail without the result of what it undoes.

That has to be known before the tool is entered. Once it has been, it may have acted before it read the result, so an
error raised on that reading could not say that nothing was done.

Only what is certain counts, since an undo that can do without the result must still run.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return, ast.Import, ast.ImportFrom)
# Parts of these may never be evaluated.
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension)
# These catch what comes of looking inside None.
_CATCHING = {"BaseException", "Exception", "TypeError", "AttributeError"}


def needs_result(function: Callable[..., Any]) -> bool:
    """Whether the function looks inside `ctx.undoing.result` before its first branch. False if it has no source."""
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    aliases: set[str] = set()

    def is_result(node: ast.expr) -> bool:
        return (text := ast.unparse(node)) in aliases or text.endswith(".undoing.result")

    for part in _in_order(definition.body):
        nodes = list(ast.walk(part))
        if not isinstance(part, (*_SIMPLE_STATEMENTS, ast.withitem)) or any(
            isinstance(node, _CONDITIONAL) for node in nodes
        ):
            return False
        if any(isinstance(node, ast.Subscript | ast.Attribute) and is_result(node.value) for node in nodes):
            return True
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        is_alias = isinstance(part, ast.Assign | ast.AnnAssign) and part.value and is_result(part.value)
        aliases = aliases | assigned if is_alias else aliases - assigned
    return False


def _in_order(statements: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """The statements, with each `with` and `try` opened up unless it could catch the failure."""
    for statement in statements:
        if isinstance(statement, ast.With | ast.AsyncWith) and not any(map(_could_catch, statement.items)):
            yield from statement.items
            yield from _in_order(statement.body)
            continue
        if isinstance(statement, ast.Try) and not any(_could_catch(each.type) for each in statement.handlers):
            yield from _in_order(statement.body)
        yield statement


def _could_catch(named: ast.AST | None) -> bool:
    return named is None or any(isinstance(node, ast.Name) and node.id in _CATCHING for node in ast.walk(named))
