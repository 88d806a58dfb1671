"""How a batch stands while it runs, and when it ends."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from workflow.core.codes import FINISHED, Status
from workflow.runtime.runs import Stop
from workflow.store.tasks import TaskRow


@dataclass(frozen=True, slots=True)
class BatchProgress:
    rows: int
    submitted: int  # rows that are in the log; none runs until all are
    completed: int
    failed: int  # or cancelled
    blocked: int  # or waiting on a blocked task's operation
    tokens: int  # used by this run
    rows_per_second: float
    seconds_left: float | None


@dataclass(slots=True)
class Group:
    """Rows that ended for one reason."""

    first_id: str
    count: int = 0


@dataclass(slots=True)
class BatchSummary:
    """The counts cover the whole file, earlier runs included. `tokens` and `stop` are this run's."""

    rows: int
    new: int = 0  # rows that the log did not have when this run began
    already_done: int = 0  # rows that had completed, failed or been cancelled by then
    counts: Counter[Status] = field(default_factory=Counter)
    failures: dict[str, Group] = field(default_factory=dict)  # by code
    blocks: dict[str, Group] = field(default_factory=dict)  # by reason
    completed_with_tool_errors: int = 0
    tokens: int = 0
    stop: Stop | None = None  # why the run ended early, if it did
    first_inputs: dict[str, Any] = field(default_factory=dict)  # by task id, masked; a dry run's only

    @property
    def unfinished(self) -> int:
        return self.rows - sum(self.counts[status] for status in FINISHED)

    def count(self, row: TaskRow) -> None:
        status = Status(row.status)
        self.counts[status] += 1
        if status is Status.COMPLETED and row.tool_errors:
            self.completed_with_tool_errors += 1
        elif status in (Status.FAILED, Status.BLOCKED):
            groups = self.failures if status is Status.FAILED else self.blocks
            groups.setdefault(row.code or "", Group(row.id)).count += 1
