r"""Finds the tasks that mention a text, in either case, and only where the log shows it.

It finds any part of a task's id, batch or thread, of what it was given, and of a call's arguments, key or result. It
also finds the whole id of an operation, a call, a response or a request.

LIKE narrows the rows down, and a regular expression that both databases read alike decides. Indexes, which the
database itself keeps up as a step is masked again or erased, spare it most of the rows:

- On Postgres, two hold the short texts. A third lists the steps whose text is long or has a `\u` escape.
- On SQLite no index may hold text, since a page that is rebalanced can keep stray copies, which no erasure overwrites.
  Its index has one bit for each pair of digits in a short text, and some pairs share a bit. That is enough to pass
  over the rows that lack an order's number, and too little to tell what they held.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import product
from typing import Any

from sqlalchemy import Boolean, ColumnElement, bindparam
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from workflow.common.text import dumps
from workflow.database.tables import DIGIT_PAIRS, IS_SEARCHED, SEARCHED_AS, SHOWN
from workflow.ledger.envelope import SUCCESS_TAIL

_WHOLE_IDS = {
    "operation_id": "(kind = 'tool_planned' OR kind = 'decision')",
    "call_id": "(kind = 'function_call' OR kind = 'mcp_approval_request')",
    "response_id": "true",
    "request_id": "true",
}
# Passes over whole escapes, so that no match starts inside one.
_JSON_BEFORE = r"^(?:[^\\]*\\(?:u....|[^u]))*?[^\\]*?"


def mentions(text: str) -> ColumnElement[bool]:
    """A condition for a query on the tasks' table."""
    return _Mentions(text)


def mentions_besides(text: str, task_id: str, seqs: Collection[int]) -> ColumnElement[bool]:
    """As `mentions`, for one task, and passing over the text of these steps of it."""
    return _Mentions(text, (task_id, seqs))


class _Mentions(ColumnElement[bool]):
    inherit_cache = False
    type = Boolean()
    _is_implicitly_boolean = True  # or SQLite is given `= 1` after it, and scans the tasks

    def __init__(self, text: str, besides: tuple[str, Collection[int]] | None = None) -> None:
        self.text, self.besides = text, besides


@compiles(_Mentions)
def _compile(element: _Mentions, compiler: SQLCompiler, **options: Any) -> str:
    def parameter(value: str) -> str:
        return compiler.process(bindparam(None, value), **options)

    search = _Search(element.text, parameter, sqlite=compiler.dialect.name == "sqlite")
    queries = search.queries_of_one(*element.besides) if element.besides else search.queries()
    return f"workflow_tasks.id IN ({' UNION ALL '.join(queries)})"


class _Search:
    """Writes the SQL for one text."""

    def __init__(self, text: str, parameter: Callable[[str], str], *, sqlite: bool) -> None:
        self._text, self._parameter, self._sqlite = text, parameter, sqlite
        self._find = "instr" if sqlite else "strpos"
        self._is_plain = all(map(_has_one_spelling, text))

    def queries(self) -> list[str]:
        """Queries for the ids of the tasks."""
        in_a_name = " OR ".join(self._in_name(name) for name in ("id", "batch", "thread"))
        found = [f"SELECT id FROM workflow_tasks WHERE {in_a_name}"]
        if self._sqlite:
            bits = sum({1 << int(pair) % 63 for pair in re.findall("(?=([0-9]{2}))", self._text)})
            found.append(self._steps_among(f"{IS_SEARCHED} AND ({DIGIT_PAIRS}) & {bits} = {bits}"))
        else:
            found += [self._steps_among(f"{SEARCHED_AS} = 'listed'"), *map(self._short_steps, ("content", "masked"))]
        return found + [
            f"SELECT task_id FROM workflow_steps WHERE {name} = {self._parameter(self._text)} AND {is_indexed}"
            for name, is_indexed in _WHOLE_IDS.items()
        ]

    def queries_of_one(self, task_id: str, passed_over: Collection[int]) -> list[str]:
        """Queries for this task's id."""
        id, seqs = self._parameter(task_id), ", ".join(f"{seq:d}" for seq in (0, *passed_over))
        in_a_name = " OR ".join(self._in_name(name) for name in ("id", "batch", "thread"))
        has_id = " OR ".join(f"{name} = {self._parameter(self._text)} AND {of}" for name, of in _WHOLE_IDS.items())
        return [
            f"SELECT id FROM workflow_tasks WHERE id = {id} AND ({in_a_name})",
            self._steps_among(f"task_id = {id} AND seq NOT IN ({seqs}) AND {IS_SEARCHED}"),
            f"SELECT task_id FROM workflow_steps WHERE task_id = {id} AND ({has_id})",
        ]

    def _in_name(self, column: str) -> str:
        pattern = self._pattern(lambda character: [re.escape(character)])
        return f"CASE WHEN {self._may_hold(column)} THEN {self._matches(column, pattern)} END"

    def _short_steps(self, column: str) -> str:
        rows = f"FROM workflow_steps WHERE {SEARCHED_AS} = '{column}'"
        # Postgres reads either the index alone or every row, and the index has no room for the task's id. So the
        # candidates are looked up again by their time. OFFSET keeps the planner from joining them any other way.
        return f"""
            SELECT task_id FROM (SELECT DISTINCT at {rows} AND {self._may_hold(column)}) found,
                LATERAL (SELECT task_id {rows} AND at = found.at AND {self._holds(column)} OFFSET 0) step"""

    def _steps_among(self, rows: str) -> str:
        holds = f"CASE WHEN {self._may_hold(SHOWN)} OR {self._has_escape(SHOWN)} THEN {self._holds(SHOWN)} END"
        return f"SELECT task_id FROM workflow_steps WHERE {rows} AND {holds}"

    def _has_escape(self, column: str) -> str:
        return rf"{column} GLOB '*\u*'" if self._sqlite else rf"strpos({column}, '\u') > 0"

    def _holds(self, json_column: str) -> str:
        """The exact condition. It takes the quickest way that is sure for the row."""
        # Every result ends alike, with words such as "error" that are no part of it.
        shown = f"replace({json_column}, '{SUCCESS_TAIL}', '')"
        is_plain = rf"{self._find}({json_column}, '\') = 0" if self._is_plain else "false"
        return f"""CASE WHEN {is_plain} THEN {self._may_hold(shown)}
            WHEN {self._has_escape(json_column)} THEN {self._matches(shown, _JSON_BEFORE + self._pattern(_spellings))}
            ELSE {self._matches(shown, _JSON_BEFORE + self._pattern(_short_spellings))} END"""

    def _may_hold(self, column: str) -> str:
        r"""A quick condition that holds wherever the text is, unless it is written with a `\u` escape."""

        def has_any(parts: Iterable[str]) -> str:
            return f"({' OR '.join(f'{self._find}({column}, {self._parameter(part)}) > 0' for part in parts)})"

        plain = "".join(each if _has_one_spelling(each) else "\0" for each in self._text).encode().lower().decode()
        pattern = self._parameter(re.sub("\0+", "%", re.sub("[%_]", r"\\\g<0>", f"\0{plain}\0")))
        if self._sqlite:
            found = [f"{column} LIKE {pattern} ESCAPE '\\'"]
        else:  # an order's digits are found in a third of the time that `lower` takes
            found = [has_any([max(re.split("[\0a-z]", plain), key=len)]), f'lower({column} COLLATE "C") LIKE {pattern}']
        # LIKE has nothing to go by in a word of another alphabet.
        if pair := re.search(r"[^\0-\x7f]{2}", "" if self._is_plain else self._text):
            found.append(has_any(map("".join, product(*map(_cases, pair[0])))))
        return " AND ".join(found)

    def _pattern(self, spellings: Callable[[str], list[str]]) -> str:
        choices = ([each for case in _cases(character) for each in spellings(case)] for character in self._text)
        return "".join(f"(?:{'|'.join(each)})" for each in choices)

    def _matches(self, column: str, pattern: str) -> str:
        return f"{column} {'REGEXP' if self._sqlite else '~'} {self._parameter(pattern)}"


def _has_one_spelling(character: str) -> bool:
    r"""Whether LIKE finds every form of it, in JSON that has no `\u` escape."""
    if character.isascii():
        return character.isprintable() and character not in '"\\/'
    return len(_cases(character)) == 1


def _spellings(character: str) -> list[str]:
    """Patterns for each way in which JSON can have a character."""
    units = character.encode("utf-16-be").hex(" ", 2).split()
    escape = "".join(r"\\u" + re.sub("[a-f]", lambda digit: f"[{digit[0]}{digit[0].upper()}]", unit) for unit in units)
    return [escape, *_short_spellings(character)]


def _short_spellings(character: str) -> list[str]:
    # A bare quote is one of JSON's own, so `"42"` finds a whole value.
    others = {'"': ['"'], "/": [r"\/"]}.get(character, [])
    return [re.escape(each) for each in (dumps(character)[1:-1], *others)]


def _cases(character: str) -> list[str]:
    """A letter in each of its cases. Neither database knows those beyond ASCII, whatever its locale."""
    if character.isascii():
        return sorted({character.lower(), character.upper()})
    return _letters_by_fold().get(character.casefold(), [character])


@cache
def _letters_by_fold() -> dict[str, list[str]]:
    found = defaultdict(list)
    for letter in map(chr, range(128, 0x1F000)):
        if letter.lower() != letter.upper():
            found[letter.casefold()].append(letter)
    return found
