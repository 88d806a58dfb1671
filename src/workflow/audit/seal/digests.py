"""What a seal holds of each row.

A row's digests are split by what may rightly happen to its columns: nothing, an erasure, or further work. The columns
come from `database/tables.py`, and a seal names them, so that it still holds after an upgrade has added more.

Whatever an erasure removes is hashed with its task's salt, which is erased too. Otherwise a seal would confirm a guess
at an erased value. These digests are a stored format: a change here breaks every seal.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, Table, select, text

from workflow.database.schema import REVISION
from workflow.database.snapshots import streamed
from workflow.database.tables import definitions, events, operations, salts, steps, tasks
from workflow.features.masking.remasking import first_shown
from workflow.ledger.policy import CREATE_JOB
from workflow.ledger.storage import LIKENESS, REFERENCE_COLUMNS

DIGEST_CHARS = 24  # 96 bits
SEALED = (tasks, steps, operations, events, definitions, salts)
# Rows of these are never changed or deleted.
CONSTANT = (definitions, salts)

_WORDS = ("content", "masked", "message", "trace", "first_shown")
_OF_A_SUBMISSION = (
    "agent",
    "tenant",
    "parent_id",
    "created_at",
    "batch",
    "caller_id",
    "role",
    "thread",
    "redo_of",
    "submitted_by",
)
_OF_AN_ERASURE = ("fingerprint", "salt", "erased_at", "prune_id")
_OF_A_NAME = ("tool", "tenant", "started_at")
_OF_A_SUCCESS = (
    "status",
    "attempt",
    "task_id",
    "call_id",
    "effect",
    "digest",
    "settled_at",
    "settled_by",
    "output_seq",
)
# These change without a new version: by erasing, by masking again, and as tasks begin to wait.
_BESIDE_THE_VERSION = (
    "version",
    "key",
    "result",
    "masked_result",
    "context_read",
    *REFERENCE_COLUMNS,
    *LIKENESS,
    "watched",
)

_VIEWS = {
    "sqlite": text("SELECT name, sql FROM sqlite_master WHERE type = 'view' AND name GLOB 'workflow_audit_*'"),
    "postgresql": text(
        "SELECT relname, pg_get_viewdef(oid) FROM pg_class"
        " WHERE relkind = 'v' AND starts_with(relname, 'workflow_audit_') AND pg_table_is_visible(oid)"
    ),
}


class TaskDigests(NamedTuple):
    id: str
    last_seq: int
    erased_at: float | None
    prune_id: int | None
    submission: str
    erasable: str
    ending: str | None  # the rest of the row, once nothing is left to run
    steps: list[str]  # for each, the digest of what is kept and then that of its words
    later_masks: str | None = None  # release 0.2.0 sealed none


class EventDigests(NamedTuple):
    id: int
    task_id: str | None
    operation_id: str | None
    action: str
    kept: str
    words: str
    later_masks: str | None = None


class OperationDigests(NamedTuple):
    id: str
    task_id: str
    version: int
    name: str
    success: str | None
    state: str
    likeness: str | None  # format version 1 had none, and a worker adds it
    result: str
    shown: str


def digest(*values: object) -> str:
    # Not `repr`, which depends on Python's version of Unicode.
    return _short(ascii(values))


def _short(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:DIGEST_CHARS]


NO_WORDS = "-" * DIGEST_CHARS


def todays_columns() -> dict[str, list[str]]:
    return {table.name: table.c.keys() for table in SEALED}


class Digests:
    """Reads rows as a seal with these columns would have."""

    def __init__(self, columns: Mapping[str, Sequence[str]]) -> None:
        self._columns = columns

    def rows(self, connection: Connection, table: Table, keys: Sequence[Any]) -> list[Any]:
        """A tuple for each of these rows that exists. It begins with the row's key."""
        if table in CONSTANT:
            query = select(key_of(table), *(table.c[name] for name in self._columns[table.name]))
            return [(row[0], digest(row[1:])) for row in connection.execute(query.where(key_of(table).in_(keys)))]
        read = self._tasks if table is tasks else self._events if table is events else self._operations
        return list(read(connection, keys))

    def _tasks(self, connection: Connection, ids: Sequence[str]) -> Iterator[TaskDigests]:
        rows = {row.id: row for row in connection.execute(select(tasks).where(tasks.c.id.in_(ids))).all()}
        found, later_masks = dict[str, list[str]](), dict[str, str | None]()
        query = self._with_words(steps).where(steps.c.task_id.in_(ids)).order_by(steps.c.task_id, steps.c.seq)
        stored = streamed(connection, query)
        place = list(query.selected_columns).index(steps.c.task_id)
        for task_id, group in groupby(stored, itemgetter(place)):
            salt = rows[task_id].salt if task_id in rows else None
            own = list(group)
            found[task_id] = [_short(ascii(row[5:])) + _words(salt, *row[:5]) for row in own]
            later_masks[task_id] = _later_masks(salt, [row[4] for row in own])
        fixed = [name for name in self._columns[tasks.name] if name in _OF_A_SUBMISSION]
        rest = [name for name in self._columns[tasks.name] if name not in (*fixed, *_OF_AN_ERASURE)]
        of_fixed, of_rest = _digest_of(tasks, fixed), _digest_of(tasks, rest)
        # Such a task learns its parent later, from a step, which `verify` compares with the row.
        of_fixed_in_a_thread = _digest_of(tasks, [name for name in fixed if name != "parent_id"])
        for row in rows.values():
            is_over = row.finished_at is not None and row.due_at is None and row.worker is None
            submitted = of_fixed(row) if row.thread is None else of_fixed_in_a_thread(row)
            parts = submitted, digest(row.fingerprint, row.salt), of_rest(row) if is_over else None
            of_steps = found.get(row.id, []), later_masks.get(row.id)
            yield TaskDigests(row.id, row.last_seq, row.erased_at, row.prune_id, *parts, *of_steps)

    def submission_with_no_batch(self, connection: Connection, task_id: str) -> str:
        """What `TaskDigests.submission` was before the task joined a batch."""
        row = connection.execute(select(tasks).where(tasks.c.id == task_id)).one()._asdict() | {"batch": None}
        return _short(ascii(tuple(row[name] for name in self._columns[tasks.name] if name in _OF_A_SUBMISSION)))

    def _events(self, connection: Connection, ids: Sequence[int]) -> Iterator[EventDigests]:
        query = self._with_words(events).add_columns(tasks.c.salt).outerjoin(tasks, tasks.c.id == events.c.task_id)
        for row in connection.execute(query.where(events.c.id.in_(ids))).all():
            # An erasure's own reason outlasts the salt.
            words = _words(None if row.action == "erase" else row.salt, row[0], row[1], row[2], None, row[3])
            masks = _later_masks(row.salt, [row.first_shown])
            yield EventDigests(row.id, row.task_id, row.operation_id, row.action, digest(row[4:-1]), words, masks)

    def _operations(self, connection: Connection, ids: Sequence[str]) -> Iterator[OperationDigests]:
        query = select(operations, tasks.c.salt).outerjoin(tasks, tasks.c.id == operations.c.task_id)
        state = [name for name in self._columns[operations.name] if name not in _BESIDE_THE_VERSION]
        of_name, of_success, of_state = (_digest_of(operations, each) for each in (_OF_A_NAME, _OF_A_SUCCESS, state))
        for row in connection.execute(query.where(operations.c.id.in_(ids))).all():
            salt = None if row.tool == CREATE_JOB else row.salt  # a job holds nobody's words, and is never erased
            yield OperationDigests(
                *(row.id, row.task_id, row.version, of_name(row)),
                success=of_success(row) if row.status == "succeeded" else None,
                state=of_state(row),
                likeness=None if row.key_likeness is None else digest(row.key_likeness, row.tenant_likeness),
                result=_words(salt, row.result, row.context_read, None, None, None),
                shown=_words(salt, row.key, row.masked_result, None, None, None),
            )

    def _with_words(self, table: Table) -> Select[Any]:
        kept = (table.c[name] for name in self._columns[table.name] if name not in _WORDS)
        return select(*(table.c[name] for name in _WORDS if name in table.c), *kept)


def key_of(table: Table) -> ColumnElement[Any]:
    return next(iter(table.primary_key))


def views(connection: Connection) -> tuple[str, dict[str, str]]:
    """Each view's digest, and what those depend on: an upgrade of the log or of Postgres rewords them."""
    dialect = connection.dialect
    server = (dialect.server_version_info or ())[:1]
    found = {name: digest(sql) for name, sql in connection.execute(_VIEWS[dialect.name]).all()}
    return f"{REVISION} {dialect.name} {server}", found


def _digest_of(table: Table, names: Sequence[str]) -> Callable[[Any], str]:
    """A function that hashes the named columns of a row, which must begin with all of the table's columns."""
    pick = itemgetter(*map(table.c.keys().index, names))
    return lambda row: _short(ascii(pick(row)))


def _later_masks(salt: str | None, cells: Sequence[str | None]) -> str | None:
    """The digest of the rows' `first_shown`, each of which changes with every mask that is added."""
    return digest(salt, *filter(None, cells)) if any(cells) else None


def _words(salt: str | None, content: object, masked: object, message: object, trace: object, cell: str | None) -> str:
    """The salted digest of a row's texts as they were first written, since a later value may be masked in them."""
    if cell is not None:
        masked, message, trace = first_shown(cell)
    elif content is None and masked is None and message is None and trace is None:
        return NO_WORDS
    # The content can be long, and escaping it would cost more than hashing it.
    return _short(f"{(salt, type(content).__name__, masked, message, trace)!a}{content}")
