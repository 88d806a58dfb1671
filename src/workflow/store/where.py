"""The filter `--where`: SQL that finds tasks by a field of their context or metadata."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Boolean, ColumnElement, bindparam
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from workflow.common.errors import InputError
from workflow.common.text import dumps, storable

MAX_CONDITIONS = 50
_FIELD = re.compile(r'(context|metadata)(\.[^."\\\x00-\x1f\ud800-\udfff]+){1,20}')
# Postgres cannot read JSON that holds NUL or half a surrogate pair. A backslash that is itself escaped is passed over.
_ODD_ESCAPES = r"'(?<!\\)((\\\\)*)\\u(0000|d[89a-f][0-9a-f]{2})', '\1\\ufffd', 'g'"

Where = Mapping[str, str | int | float | bool]


class Condition(NamedTuple):
    path: tuple[str, ...]
    value: str  # text as it is, and anything else as JSON


def conditions_of(where: object) -> list[Condition]:
    """Dropping a condition that is empty would choose every task, so it is refused."""
    if not (isinstance(where, Mapping) and 0 < len(where) <= MAX_CONDITIONS):
        raise InputError(f'where must hold 1 to {MAX_CONDITIONS} fields and values, such as {{"context.user": "u1"}}.')
    found = []
    for field, value in where.items():
        if not (isinstance(field, str) and _FIELD.fullmatch(field)):
            raise InputError(
                f"Tasks cannot be found by {field!r}. Name a field such as context.user or metadata.order."
            )
        if not isinstance(value, str | int | float) or not str(value).strip():
            raise InputError(f"The value for {field} is {value!r}. Give text that is not empty, a number or a boolean.")
        text = storable(value) if isinstance(value, str) else str(value).lower()
        found.append(Condition(tuple(field.split(".")), text))
    return found


def matches(task_id: str, condition: Condition, spell: Callable[[str, str], str], *, sqlite: bool) -> str:
    """A condition on the column `task_id`. `spell` turns a name and a value into a parameter or a literal.

    It reads the real values, and so needs the tables. Only a submission that holds the value somewhere is parsed.
    """
    if sqlite:
        path = spell("path", "$" + "".join(f'."{name}"' for name in condition.path))
        kind, scalar = f"json_type(w.content, {path})", f"CAST(json_extract(w.content, {path}) AS text)"
        value = f"CASE WHEN {kind} IN ('true', 'false') THEN {kind} ELSE {scalar} END"
    else:
        names = ", ".join(spell(f"name_{place}", name) for place, name in enumerate(condition.path))
        value = f"json_extract_path_text(CAST(regexp_replace(w.content, {_ODD_ESCAPES}) AS json), {names})"
    holds = f"{'instr' if sqlite else 'strpos'}(w.content, {spell('json', dumps(condition.value)[1:-1])}) > 0"
    return (
        f"EXISTS (SELECT 1 FROM workflow_steps w WHERE w.task_id = {task_id} AND w.seq = 1"
        f" AND CASE WHEN {holds} THEN {value} = {spell('value', condition.value)} END)"
    )


class Matches(ColumnElement[bool]):
    """`matches` for a query on the tasks' table, in whichever dialect runs it."""

    inherit_cache = False
    type = Boolean()

    def __init__(self, condition: Condition) -> None:
        self.condition = condition


@compiles(Matches)
def _compile(element: Matches, compiler: SQLCompiler, **options: Any) -> str:
    def spell(_: str, value: str) -> str:
        return compiler.process(bindparam(None, value), **options)

    return matches("workflow_tasks.id", element.condition, spell, sqlite=compiler.dialect.name == "sqlite")
