"""A batch file as rows, each of which is one task.

Formats. The extension decides: `.jsonl` or `.ndjson`; `.csv`, `.tsv` or `.txt`; `.xlsx`. Text is UTF-8. A table has
a header, perhaps under a title, and is separated by commas, semicolons, tabs or bars. Empty rows are skipped.

Headers. A header, or a top-level JSON key, is trimmed and put in lower case, and each run of spaces or hyphens in it
becomes `_`; full-width letters become plain ones. `Order ID` is `order_id`, `orderId` is `orderid`, and `订单号` is
unchanged. Templates and `id_column` name columns by the same rule.

Values. A cell is text: `007` is not 7. It is trimmed, and its line breaks are line feeds; so is a top-level JSON
string. Other JSON values keep their type. An empty cell, `""` and `null` all count as absent. For numbers and dates
in a workbook, see `number_formats`.

Columns. `input` is the task's input: text, or in JSON Lines a list of Responses input items. `id` and `tenant` are
optional. Every other column that is not empty in the row is a key of the task's context, including those that a
template or `id_column` names. With a template, `input` is such an ordinary column; with another `id_column`, `id` is.

Ids. Either every row has an id or none has. The task id is the prefix and then the row's id, or else
`row-HASH-N`: a hash of the input, tenant and context, and the row's count among identical rows. Sorting or renaming
the file, moving columns, respelling headers and changing format all keep that id. Changing a value or the template,
or adding a filled column, makes a new task. So does a spreadsheet that saves `007` as `7`, in an id as in any other
cell: see `RowReader.rough_digest` and `RowReader.sample`.
"""

import os
import sqlite3
import threading
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from workflow.batch.cells import BadLine, Record, as_text, column_name, quoted
from workflow.batch.files import Problems, read_records
from workflow.batch.identity import digest, fingerprint, rough_fingerprint
from workflow.batch.template import Template
from workflow.core.errors import InputError
from workflow.core.text import MAX_NAME_CHARS, dumps, is_name, loads

# Long rows make short pages, so that a page stays small in memory and as a statement.
_MAX_PAGE_CHARS = 2_000_000
# Almost surely holds a rewritten row if one row in twenty was rewritten.
SAMPLE_ROWS = 128


@dataclass(frozen=True, slots=True)
class Row:
    """One task. `line` is where it starts in the file, or its row number in a sheet; `id` includes the prefix."""

    line: int
    id: str
    input: str | list[dict[str, Any]]
    tenant: str | None
    context: dict[str, Any]


class RowReader:
    """A checked file's rows, in a private temporary database that goes away on `close` or when the process dies.

    Iterating gives them in the file's order, any number of times and from any thread.
    """

    def __init__(self) -> None:
        self.has_ids = False
        self._count = self._sum = self._rough_inputs = self._rough_ids = 0
        self._lock = threading.Lock()
        self._spool = sqlite3.connect("", check_same_thread=False)
        self._spool.executescript(
            """
            PRAGMA temp_store = FILE;
            CREATE TABLE rows (number INTEGER PRIMARY KEY, line INTEGER, id TEXT UNIQUE, task TEXT, look TEXT);
            CREATE INDEX looks ON rows (look);
            CREATE TABLE copies (fingerprint BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID;
            """
        )

    @property
    def digest(self) -> str:
        """A hash of the rows, with their own ids if any. Order, file name, format and prefix do not affect it."""
        return digest(self._sum).hex()

    @property
    def rough_digest(self) -> str:
        """A hash of just the cells that make the input, then `-` and one of the ids if there are any. Both are blind
        to how numbers and dates are spelled.

        A file that matches an earlier batch in this but not in `digest` may well be that batch: saved again by a
        spreadsheet, given a column of notes or ids, or run with a reworded template. Its task ids may all be new, so
        running it unasked could repeat every row.
        """
        return digest(self._rough_inputs).hex() + (f"-{digest(self._rough_ids).hex()}" if self.has_ids else "")

    @property
    def sample(self) -> dict[str, str]:
        """Some rows' task ids, by a rough hash of all their cells. It finds a file that was rewritten and edited."""
        with self._lock:
            return dict(self._spool.execute("SELECT look, id FROM rows ORDER BY look LIMIT ?", (SAMPLE_ROWS,)))

    def stand_ins(self, sample: Mapping[str, str]) -> Iterator[tuple[int, str, str]]:
        """For each sampled task that this file lacks but has a row much like: that row's line and id, and the task."""
        query = "SELECT line, id FROM rows WHERE look = ? AND NOT EXISTS (SELECT 1 FROM rows WHERE id = ?) LIMIT 1"
        for look, earlier_id in sample.items():
            with self._lock:
                found = self._spool.execute(query, (look, earlier_id)).fetchone()
            if found:
                yield found[0], found[1], earlier_id

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return (row for page in self.pages(1) for row in page)

    def pages(self, size: int) -> Iterator[list[Row]]:
        page: list[Row] = []
        chars = 0
        for number in range(self._count):
            with self._lock:
                found = self._spool.execute("SELECT line, id, task FROM rows WHERE number = ?", (number,)).fetchone()
            page.append(Row(found[0], found[1], *loads(found[2])))
            chars += len(found[2])
            if len(page) == size or chars >= _MAX_PAGE_CHARS or number == self._count - 1:
                yield page
                page, chars = [], 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._spool.close()

    def _add(self, record: Record, template: Template | None, id_column: str | None, prefix: str) -> Row:
        line = record.line
        own_id = _name(record, id_column or "id")
        if id_column and own_id is None:
            raise BadLine(line, f"{quoted(id_column)} is empty or missing. Give every row an id.")
        input, tenant = _input(record, template), _name(record, "tenant")
        taken = ("tenant", None if template else "input", "id" if id_column in (None, "id") else None)
        context = {name: value for name, value in sorted(record.values.items()) if name not in taken}

        if not self._count:
            self.has_ids = own_id is not None
        elif self.has_ids != (own_id is not None):
            (first,) = self._spool.execute("SELECT line FROM rows WHERE number = 0").fetchone()
            contrast = "no id, but line {} has one" if self.has_ids else "an id, but line {} has none"
            raise BadLine(line, f"it has {contrast.format(first)}. Give every row an id, or none.")

        content = fingerprint(input, tenant, context)
        task_id = prefix + (unicodedata.normalize("NFC", own_id) if own_id else self._content_id(content))
        if not is_name(task_id):
            raise BadLine(line, f"the task id {quoted(task_id)} has over {MAX_NAME_CHARS} characters. Shorten it.")
        look = rough_fingerprint([value for _, value in sorted(record.values.items())])[:8].hex()
        try:
            task = dumps([input, tenant, context])
            self._spool.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", (self._count, line, task_id, task, look))
        except sqlite3.IntegrityError:
            (first,) = self._spool.execute("SELECT line FROM rows WHERE id = ?", (task_id,)).fetchone()
            raise BadLine(line, f"the id {quoted(task_id)} is on line {first} too. Give each row its own.") from None
        self._count += 1
        # Sums, because order must not matter and copies must.
        self._sum += int.from_bytes(digest([own_id, content.hex()]))
        sources = sorted(set(template.columns)) if template else ["input"]
        self._rough_inputs += int.from_bytes(rough_fingerprint([record.values[name] for name in sources]))
        self._rough_ids += int.from_bytes(rough_fingerprint([own_id])) if own_id else 0
        return Row(line, task_id, input, tenant, context)

    def _content_id(self, content: bytes) -> str:
        key = content[:16]
        (count,) = self._spool.execute(
            "INSERT INTO copies VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count", (key,)
        ).fetchone()
        return f"row-{key.hex()}-{count}"


def read_file(
    path: str | os.PathLike[str],
    *,
    template: str | None = None,
    id_column: str | None = None,
    prefix: str = "",
    check: Callable[[Row], object] | None = None,
) -> RowReader:
    """Check the whole file and copy its rows aside, so that later changes to it do no harm. Use it in `with`.

    Raises InputError if any row is bad, or if there is none. Memory does not grow with the number of rows.
    `check` can refuse a row by raising InputError.
    """
    path = Path(path)
    form = None if template is None else Template(template)
    if id_column is not None and not (id_column := column_name(id_column)):
        raise InputError("The id column has no name. Name one, or leave the option out.")
    if prefix and not (is_name(prefix) and prefix.isprintable()):
        raise InputError(f"The prefix {quoted(prefix)} is too long or is not printable. Use a short, plain one.")
    needed = list(dict.fromkeys([*(form.columns if form else ["input"]), *([id_column] if id_column else [])]))
    rows, problems = RowReader(), Problems(path)
    try:
        for record in read_records(path, needed):
            try:
                if isinstance(record, BadLine):
                    raise record
                row = rows._add(record, form, id_column, prefix)
                if check:
                    check(row)
            except BadLine as problem:
                problems.add(problem)
            except InputError as error:
                problems.add(BadLine(record.line, str(error)))
        problems.raise_if_any()
        if not rows:
            raise InputError(f"{path} has no rows. Check that it is the right file, and that it was saved.")
    except BaseException as error:
        rows.close()
        if isinstance(error, sqlite3.OperationalError):
            raise InputError(
                f"Cannot make a working copy of {path}: {error}. Set TMPDIR to a disk with room."
            ) from None
        raise
    return rows


def _name(record: Record, column: str) -> str | None:
    value = record.values.get(column)
    if value is None:
        return None
    if isinstance(value, bool | list | dict):
        raise BadLine(record.line, f"{quoted(column)} is {quoted(as_text(value))}. Make it text or a number.")
    if isinstance(value, float) and abs(value) >= 2**53:
        raise BadLine(record.line, f"{quoted(column)} is {value}, a number that has been rounded. Write it as text.")
    if not is_name(text := as_text(value)):
        raise BadLine(record.line, f"{quoted(column)} has over {MAX_NAME_CHARS} characters. Shorten it.")
    return text


def _input(record: Record, template: Template | None) -> str | list[dict[str, Any]]:
    for column in template.columns if template else ["input"]:
        if column not in record.values:
            fix = "The template needs it" if template else "Fill it in, delete the row, or use --template"
            raise BadLine(record.line, f"{quoted(column)} is empty or missing. {fix}.")
    if template:
        return template.render(record.values)
    value = record.values["input"]
    if isinstance(value, str) or (isinstance(value, list) and value and all(isinstance(v, dict) for v in value)):
        return value
    raise BadLine(
        record.line, f"'input' is {quoted(as_text(value))}. Make it text, or a list of Responses input items."
    )
