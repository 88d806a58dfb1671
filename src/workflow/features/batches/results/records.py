"""What became of a row: as an object for JSON Lines, and as columns for a spreadsheet."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from workflow.common.codes import Status
from workflow.common.text import Json, dumps
from workflow.features.batches.results.undone import Undone
from workflow.features.batches.summary import RehearsedCall
from workflow.log.steps import FunctionCallOutput, OutputStatus
from workflow.loop.outcomes import key_text
from workflow.loop.state import Call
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
    "effects_undone": ("effects_undone",),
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
    undone: Undone = field(default_factory=dict)  # of the effects of all those tasks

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
        if self.undone:
            record = record | {"effects_undone": self._undone_effects()}
        return record if self.task.id == self.id else record | {"id": self.id, "redone_as": self.task.id}

    def for_table(self) -> Json:
        if self.rehearsed is not None:
            would = "; ".join(f"would {call.would}: {call.tool} {dumps(call.arguments)}" for call in self.rehearsed)
            return self.to_json() | {"effects_rehearsed": would or None, "cells": self.cells}
        record, own = self.to_json(), [self.task] if self.task else []
        return record | {
            # A refund stands, whichever of the row's tasks made it.
            "effects_made": self._standing_effects([*self.superseded, *own], OutputStatus.OK),
            "effects_replayed": self._standing_effects(own, OutputStatus.REPLAYED),
            "effects_undone": "; ".join(record.get("effects_undone", ())) or None,
            "cells": self.cells,
        }

    def _standing_effects(self, tasks: Iterable[Task], status: OutputStatus) -> str | None:
        calls = _calls_with_effects(tasks, status)
        return "; ".join(_effect_name(call) for call in calls if _effect_id(call) not in self.undone) or None

    def _undone_effects(self) -> list[str]:
        """Each is named once, although a redo may have been given what the row's first task made."""
        calls = _calls_with_effects(filter(None, [*self.superseded, self.task]), OutputStatus.OK, OutputStatus.REPLAYED)
        names = {_effect_id(call): _effect_name(call) for call in calls}
        return [name + self.undone[id] for id, name in names.items() if id in self.undone]


def _calls_with_effects(tasks: Iterable[Task], *statuses: OutputStatus) -> Iterator[Call]:
    for task in tasks:
        for call in task.state.calls.values():
            if call.operation_id and isinstance(call.output, FunctionCallOutput) and call.output.status in statuses:
                yield call


def _effect_id(call: Call) -> str:
    """The key under which `Undone` would have the call's effect."""
    return call.child_ended.child if call.child_ended else call.operation_id or ""


def _effect_name(call: Call) -> str:
    return call.tool if (key := key_text(call)) is None else f"{call.tool}({key})"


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
