"""The one write that advances tasks. However many tasks a commit serves, it takes at most four statements."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, TextClause, text

from workflow.core.codes import Status
from workflow.core.text import Json, dumps
from workflow.database import tables
from workflow.ledger.operation import Operation
from workflow.log.steps import PAYLOAD_VERSION, STORED_FIELDS, Step

_OPERATION_COLUMNS = frozenset(tables.operations.c.keys())
_stored_values = attrgetter(*STORED_FIELDS)


class Stale(Exception):
    """An operation changed after it was read, so nothing that was decided on that reading is stored."""


class Appended(Enum):
    STORED = auto()
    DECLINED = auto()  # stored, all but the start: its operation is not at the version before
    FENCED = auto()  # nothing stored: the task has another driver, or for a new task, the id is taken


class Release(NamedTuple):
    """Gives the task up."""

    status: Status
    code: str | None = None
    due_at: float | None = None
    operation_id: str | None = None
    operation_version: int | None = None
    finished_at: float | None = None


@dataclass(slots=True)
class Append:
    task_id: str
    token: int
    after_seq: int
    steps: Sequence[Step]
    tool_errors: int = 0
    operations: Sequence[Operation] = ()
    # An attempt's first step and the operation's version that it makes. They are stored together or left out.
    start: tuple[Step, Operation] | None = None
    park: Release | None = None
    new_task: Json = field(default_factory=dict)

    @property
    def last_seq(self) -> int:
        return self.after_seq + len(self.steps) + (self.start is not None)


def append_all(connection: Connection, appends: list[Append]) -> list[Appended]:
    if len({append.task_id for append in appends}) < len(appends):
        return [append_all(connection, [append])[0] for append in appends]
    sql = _statements(connection.dialect.name)
    ordered = sorted(appends, key=lambda append: append.task_id)
    held = _run(connection, sql.advance_tasks, [_task_row(each) for each in ordered if not each.new_task])
    held |= _run(connection, sql.insert_tasks, [_task_row(each) | each.new_task for each in ordered if each.new_task])
    live = [append for append in ordered if append.task_id in held]

    declined = _store_operations(connection, live)
    if declined:
        column = tables.tasks.c.last_seq
        connection.execute(tables.tasks.update().where(tables.tasks.c.id.in_(declined)).values(last_seq=column - 1))

    rows = [_step_row(append.task_id, step) for append in live for step in append.steps]
    rows += [_step_row(each.task_id, each.start[0]) for each in live if each.start and each.task_id not in declined]
    if rows:
        connection.execute(sql.insert_steps, {"rows": dumps(rows)})
    return [
        Appended.DECLINED if each.task_id in declined else Appended.STORED if each.task_id in held else Appended.FENCED
        for each in appends
    ]


def swap_operations(connection: Connection, operations: Iterable[Operation]) -> set[str]:
    """Store each operation over the version before it. Returns the ids of those that were stored."""
    rows = [
        {name: value for name, value in zip(each._fields, each, strict=True) if name in _OPERATION_COLUMNS}
        for each in sorted(operations, key=lambda operation: operation.id)
    ]
    return _run(connection, _statements(connection.dialect.name).swap_operations, rows)


def _store_operations(connection: Connection, appends: list[Append]) -> set[str]:
    """Returns the tasks whose start was declined."""
    changes = [operation for append in appends for operation in append.operations]
    wanted = {operation.id: operation for operation in changes}
    if len(wanted) < len(changes):
        raise Stale
    starts = {append.task_id: append.start[1] for append in appends if append.start}
    for operation in starts.values():
        wanted.setdefault(operation.id, operation)
    stored = swap_operations(connection, wanted.values())
    if any(operation.id not in stored for operation in changes):
        raise Stale
    return {task_id for task_id, start in starts.items() if start.id not in stored or wanted[start.id] is not start}


def _run(connection: Connection, statement: TextClause, rows: list[Json]) -> set[str]:
    return set(connection.execute(statement, {"rows": dumps(rows)}).scalars().all()) if rows else set()


def _task_row(append: Append) -> Json:
    row: Json = {"id": append.task_id, "token": append.token, "last_seq": append.last_seq}
    row["after_seq"], row["tool_errors"] = append.after_seq, append.tool_errors
    return row | append.park._asdict() if append.park else row


def _step_row(task_id: str, step: Step) -> Json:
    row = {name: value for name, value in zip(STORED_FIELDS, _stored_values(step), strict=True) if value is not None}
    row["task_id"], row["version"] = task_id, PAYLOAD_VERSION
    if step.facts is not None:
        row["facts"] = dumps(step.facts)
    return row


class _Statements(NamedTuple):
    insert_tasks: TextClause
    advance_tasks: TextClause
    swap_operations: TextClause
    insert_steps: TextClause


@cache
def _statements(dialect: str) -> _Statements:
    """Rows travel as one JSON array, so that a statement's text and its cost in Python do not grow with the group."""

    def rows(types: dict[str, Any]) -> str:
        if dialect == "sqlite":
            columns = ", ".join(f"json_extract(value, '$.{name}') AS \"{name}\"" for name in types)
            # Otherwise `value` is written out as text again for each column.
            return f"(WITH e AS MATERIALIZED (SELECT value FROM json_each(:rows)) SELECT {columns} FROM e) AS r"
        columns = ", ".join(f'"{name}" {kind}'.replace("DOUBLE", "float8") for name, kind in types.items())
        return f"json_to_recordset(CAST(:rows AS json)) AS r({columns})"

    def types_of(table: Table) -> dict[str, Any]:
        return {column.name: column.type for column in table.c}

    def insert(table: Table) -> str:
        names = ", ".join(f'"{column.name}"' for column in table.c)
        # SQLite needs a WHERE here to tell ON CONFLICT from a join's ON.
        return f"INSERT INTO {table.name} ({names}) SELECT {names} FROM {rows(types_of(table))} WHERE true"

    changing = ", ".join(f'"{name}" = excluded."{name}"' for name in sorted(_OPERATION_COLUMNS - {"id"}))
    advance = f"""
        UPDATE workflow_tasks SET
            last_seq = r.last_seq, tool_errors = r.tool_errors, code = r.code, due_at = r.due_at,
            operation_id = r.operation_id, operation_version = r.operation_version,
            status = COALESCE(r.status, workflow_tasks.status),
            worker = CASE WHEN r.status IS NULL THEN workflow_tasks.worker END,
            token = CASE WHEN r.status IS NULL THEN r.token ELSE r.token + 1 END,
            finished_at = CASE WHEN r.status IS NULL THEN workflow_tasks.finished_at ELSE r.finished_at END
        FROM {rows(types_of(tables.tasks) | {"after_seq": "INTEGER"})}
        WHERE workflow_tasks.id = r.id AND workflow_tasks.token = r.token AND workflow_tasks.last_seq = r.after_seq
        RETURNING workflow_tasks.id
    """
    swap = f"""
        {insert(tables.operations)} ON CONFLICT (id) DO UPDATE SET {changing}
        WHERE workflow_operations.version = excluded.version - 1 RETURNING id
    """
    new = f"{insert(tables.tasks)} ON CONFLICT (id) DO NOTHING RETURNING id"
    return _Statements(text(new), text(advance), text(swap), text(insert(tables.steps)))
