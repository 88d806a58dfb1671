"""What became of a row: as an object for JSON Lines, and as columns for a spreadsheet."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from workflow.common.codes import Status
from workflow.common.text import Json, dumps
from workflow.features.batches.summary import RehearsedCall
from workflow.log.steps import FunctionCallOutput, OutputStatus
from workflow.loop.outcomes import key_text
from workflow.loop.task import Task

SKIPPED = "skipped"
NOT_RUN = "not_run"
REHEARSED = "rehearsed"
BAD_ROW = "BAD_ROW"

Columns = Mapping[str, tuple[str, ...]]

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
}


@dataclass(frozen=True, slots=True)
class RowResult:
    """Everything in it is masked. A row with no task was skipped, if it has a `problem`, or else has not been run."""

    id: str | None
    cells: Json  # by the input's columns
    task: Task | None = None
    problem: str | None = None
    rehearsed: list[RehearsedCall] | None = None  # if its task is a rehearsal's
    superseded: Sequence[Task] = ()  # the row's other tasks, if it was redone

    def to_json(self, of_task: Json | None = None) -> Json:
        """`of_task` is the task's object, if the caller has a fuller one."""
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
        return record if self.task.id == self.id else record | {"id": self.id, "redone_as": self.task.id}

    def for_table(self) -> Json:
        if self.rehearsed is not None:
            would = "; ".join(f"would {call.would}: {call.tool} {dumps(call.arguments)}" for call in self.rehearsed)
            return self.to_json() | {"effects_rehearsed": would or None, "cells": self.cells}
        own = [self.task] if self.task else []
        # A refund stands, whichever of the row's tasks made it.
        made, replayed = _effects([*self.superseded, *own], OutputStatus.OK), _effects(own, OutputStatus.REPLAYED)
        return self.to_json() | {"effects_made": made, "effects_replayed": replayed, "cells": self.cells}


def _effects(tasks: Iterable[Task], status: OutputStatus) -> str | None:
    named = (
        call.tool if (key := key_text(call)) is None else f"{call.tool}({key})"
        for task in tasks
        for call in task.state.calls.values()
        if call.operation_id and isinstance(call.output, FunctionCallOutput) and call.output.status is status
    )
    return "; ".join(named) or None


def columns_for(answer_fields: Iterable[str], input_columns: Iterable[str], *, rehearsal: bool = False) -> Columns:
    """Ours come first and keep their names, so that whatever reads them need not know the agent or the input."""
    columns = {**COLUMNS, **({"effects_rehearsed": ("effects_rehearsed",)} if rehearsal else {})}
    for name in answer_fields:
        columns[f"answer_{name}"] = ("answer", name)
    for name in input_columns:
        heading = name
        while heading in columns:
            heading = f"input_{heading}"
        columns[heading] = ("cells", name)
    return columns


def cells_of(record: Mapping[str, Any], columns: Columns) -> list[object]:
    # An empty cell is easier to filter on than "[]".
    record = {**record, "tool_errors": record.get("tool_errors") or None}
    return [_pick(record, keys) for keys in columns.values()]


def _pick(value: Any, keys: tuple[str, ...]) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
