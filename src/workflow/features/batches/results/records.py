"""What became of a row, with which of its effects still stand: as an object for JSON Lines, and as columns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sqlalchemy import Connection, select

from workflow.common.codes import Role, Status
from workflow.common.paging import in_pages
from workflow.common.text import Json, dumps
from workflow.database.tables import operations, steps
from workflow.features.batches.summary import RehearsedCall
from workflow.features.undo.rules import effect_id
from workflow.ledger.operation import FAILED, SUCCEEDED
from workflow.log.codec import Kind
from workflow.log.steps import FunctionCallOutput, OutputStatus
from workflow.loop.outcomes import key_text
from workflow.loop.state import Call
from workflow.loop.task import Task
from workflow.store.tasks import PAGE, descendants

SKIPPED = "skipped"
NOT_RUN = "not_run"
REHEARSED = "rehearsed"
BAD_ROW = "BAD_ROW"

Columns = Mapping[str, tuple[str, ...]]


# By the id of an operation or of a child task: what follows the effect's name, which is nothing if it is surely gone.
Undone = dict[str, str]
_UNSETTLED = " [undo not settled]"
_OF_A_CHILD = " [some or all of its effects]"

# Each column, and where its value is in `RowResult.for_table`.
COLUMNS: Columns = {
    "id": ("id",),
    "status": ("status",),
    "answer": ("answer",),
    "error_code": ("error", "code"),
    "error_message": ("error", "message"),
    "tool_errors": ("tool_errors",),
    "blocked_reason": ("blocked", "reason"),
    "blocked_operation_id": ("blocked", "operation_id"),
    "blocked_call_id": ("blocked", "call_id"),
    "blocked_message": ("blocked", "message"),
    "blocked_command": ("blocked", "command"),
    "input_tokens": ("usage", "input_tokens"),
    "output_tokens": ("usage", "output_tokens"),
    "total_tokens": ("usage", "total_tokens"),
    "cost": ("cost",),
    "effects_made": ("effects_made",),
    "effects_replayed": ("effects_replayed",),
    "redone_as": ("redone_as",),
    "effects_undone": ("effects_undone",),
    "effects_failed": ("effects_failed",),
}


_undos = operations.alias("undos")
_UNDOS_OF_RESULTS = (
    select(steps.c.task_id, steps.c.operation_id, _undos.c.status)
    .join_from(steps, operations, operations.c.id == steps.c.operation_id)
    .join(_undos, _undos.c.id == operations.c.undo_id)
    .where(steps.c.kind == Kind.FUNCTION_CALL_OUTPUT.value, steps.c.status != OutputStatus.ERROR.value)
    .where(_undos.c.status != FAILED.value)
)


@dataclass(frozen=True, slots=True)
class RowResult:
    """What became of one row. Everything in it is masked.

    A row with no task was skipped, if it has a `problem`, or else has not been run.
    """

    id: str | None
    cells: Json  # by the input's columns
    task: Task | None = None
    problem: str | None = None
    rehearsed: list[RehearsedCall] | None = None  # if its task is a rehearsal's
    superseded: Sequence[Task] = ()  # the row's other tasks, if it was redone
    undone: Undone = field(default_factory=dict)  # of the effects of all those tasks
    is_pruned: bool = False  # the log no longer has what its task was given or answered

    def to_json(self, of_task: Json | None = None) -> Json:
        """The row's object in JSON Lines. `of_task` is the task's object, if the caller has a fuller one."""
        if self.task is None:
            error = {"code": BAD_ROW, "message": self.problem} if self.problem else None
            return {"id": self.id, "status": SKIPPED if error else NOT_RUN, "answer": None, "error": error}
        record = of_task or self.task.to_json()
        if self.rehearsed is not None:
            # Nothing in it may pass for work that was done, or name a task that the log has.
            status = self.task.status.value if self.task.status is Status.FAILED else REHEARSED
            return record | {"id": self.id, "status": status, "blocked": None, "calls": [*map(asdict, self.rehearsed)]}
        answered = [task for task in self.superseded if task.status is Status.COMPLETED]
        if answered and self.task.status is not Status.COMPLETED:  # only an answer replaces an answer
            record = record | {"answer": answered[-1].to_json()["answer"]}
        if self.undone:
            record = record | {"effects_undone": self._undone_effects()}
        return record if self.task.id == self.id else record | {"id": self.id, "redone_as": self.task.id}

    def for_table(self) -> Json:
        """The row's object, with what only a table has: its effects as text, and its cells."""
        if self.rehearsed is not None:
            would = "; ".join(f"would {call.would}: {call.tool} {dumps(call.arguments)}" for call in self.rehearsed)
            return self.to_json() | {"effects_rehearsed": would or None, "effects_failed": None, "cells": self.cells}
        record, own = self.to_json(), [self.task] if self.task else []
        return record | {
            # A refund stands, whichever of the row's tasks made it.
            "effects_made": self._standing_effects([*self.superseded, *own], OutputStatus.OK),
            "effects_replayed": self._standing_effects(own, OutputStatus.REPLAYED),
            "effects_undone": "; ".join(record.get("effects_undone", ())) or None,
            "effects_failed": "; ".join(str(each) for task in own for each in task.effects_failed) or None,
            "cells": self.cells,
        }

    def _standing_effects(self, tasks: Iterable[Task], status: OutputStatus) -> str | None:
        calls = _calls_with_effects(tasks, status)
        return "; ".join(_effect_name(call) for call in calls if effect_id(call) not in self.undone) or None

    def _undone_effects(self) -> list[str]:
        """The names of the undone effects, each once, although a redo may have been given what the first task made."""
        calls = _calls_with_effects(filter(None, [*self.superseded, self.task]), OutputStatus.OK, OutputStatus.REPLAYED)
        names = {effect_id(call): _effect_name(call) for call in calls}
        return [name + self.undone[id] for id, name in names.items() if id in self.undone]


def read_undone(connection: Connection, task_ids: Sequence[str]) -> dict[str, Undone]:
    """By task, what it was told had succeeded, and no longer stands or may not. Tasks with none are left out.

    It goes by the operations, and so sees an undo whoever ran it: the engine, another task's model or a direct call.
    """
    # A child that failed may have undone itself, but its caller was never told that it had succeeded.
    started = descendants(connection, task_ids)
    children = [row for row in started if row.role == Role.CHILD and row.status == Status.COMPLETED]
    found: defaultdict[str, Undone] = defaultdict(dict)
    for ids in in_pages([*task_ids, *(child.id for child in children)], PAGE):
        for task_id, operation_id, status in connection.execute(_UNDOS_OF_RESULTS.where(steps.c.task_id.in_(ids))):
            found[task_id][operation_id] = "" if status == SUCCEEDED else _UNSETTLED
    for child in reversed(children):  # the deepest first
        if child.id in found and child.caller_id:
            found[child.caller_id][child.id] = _OF_A_CHILD
    return dict(found)


def _calls_with_effects(tasks: Iterable[Task], *statuses: OutputStatus) -> Iterator[Call]:
    for task in tasks:
        for call in task.state.calls.values():
            if call.operation_id and isinstance(call.output, FunctionCallOutput) and call.output.status in statuses:
                yield call


def _effect_name(call: Call) -> str:
    return call.tool if (key := key_text(call)) is None else f"{call.tool}({key})"


def columns_for(
    answer_fields: Iterable[str], input_columns: Iterable[str], *, rehearsal: bool, uses_model: bool
) -> Columns:
    """The columns of a table of results.

    Ours come first and keep their names, so that whatever reads them need not know the agent or the input.
    """
    columns = {**COLUMNS, **({"effects_rehearsed": ("effects_rehearsed",)} if rehearsal else {})}
    if not uses_model:
        columns = {heading: keys for heading, keys in columns.items() if keys[0] not in ("usage", "cost")}
    for name in answer_fields:
        columns[f"answer_{name}"] = ("answer", name)
    for name in input_columns:
        heading = name
        while heading in columns or heading in COLUMNS:
            heading = f"input_{heading}"
        columns[heading] = ("cells", name)
    return columns


def in_reading_order(columns: Columns) -> Columns:
    """The columns as a person wants them: the row, what became of it, and then the details."""

    def rank(heading: str) -> int:
        source = columns[heading][0]
        order = ("id", "cells", "status", "answer", "effects", "error", "blocked")
        return order.index(kind) if (kind := source.partition("_")[0]) in order else len(order)

    return {heading: columns[heading] for heading in sorted(columns, key=rank)}


def cells_of(record: Mapping[str, Any], columns: Columns) -> list[object]:
    # An empty cell is easier to filter on than "[]".
    record = {**record, "tool_errors": record.get("tool_errors") or None}
    return [_pick(record, keys) for keys in columns.values()]


def _pick(value: Any, keys: tuple[str, ...]) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
