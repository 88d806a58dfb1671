"""What `workflow resume` and `worker` print while they run."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from workflow.cli import hints
from workflow.cli.tasks import Brief, as_object, outcome, tally
from workflow.cli.terminal import note, one_line, report
from workflow.common.codes import FINISHED, BlockReason, Status
from workflow.common.errors import WorkflowError
from workflow.common.text import dumps

if TYPE_CHECKING:
    from workflow.engine.asynchronous import AsyncEngine
    from workflow.loop.task import Task
    from workflow.store.query import Filters

# About when a person starts to wonder.
QUIET_SECONDS = 5.0
_REMINDER_SECONDS = 60.0
UNFINISHED_STATUSES = [status for status in Status if status not in FINISHED]
_UNDER_WAY = (Status.QUEUED, Status.RUNNING, Status.WAITING)


class Results:
    """Prints each task as it comes to rest, and keeps only the counts."""

    def __init__(self, as_json: bool) -> None:
        self.counts: Counter[Status] = Counter()
        self._as_json, self._brief = as_json, Brief()

    @contextmanager
    def explaining_silence(self, engine: "AsyncEngine", ids: Sequence[str], filters: "Filters") -> Iterator[None]:
        """A timer or another worker's lease can hold a task for minutes, which looks like a hang."""

        async def explain() -> None:
            pause = QUIET_SECONDS
            while True:
                printed = self.counts.total()
                await asyncio.sleep(pause)
                if self.counts.total() > printed:
                    continue
                with suppress(WorkflowError):  # the run meets it too, and reports it
                    if left := await _under_way(engine, ids, filters):
                        why = hints.command("resume", "--dry-run")
                        note(f"Still at work on {tally(left)}. To see what each waits for: {why}")
                        pause = _REMINDER_SECONDS

        explaining = asyncio.create_task(explain())
        try:
            yield
        finally:
            explaining.cancel()

    def add(self, task: "Task", unknown: Sequence[str] | None = None) -> None:
        if unknown is None:
            hold = task.blocked
            unknown = (
                [hold.operation_id] if hold and hold.operation_id and hold.reason == BlockReason.OUTCOME_UNKNOWN else []
            )
        self.counts[task.status] += 1
        if self._as_json:
            report(dumps(as_object(task, unknown)))
        elif self._brief.is_first_of_its_kind(task, unknown):
            report(outcome(task, unknown))
        else:
            report(f"{task.id}  {task.status}  {self._brief.line(task, unknown)}".rstrip())

    def conclude(self, engine: "AsyncEngine") -> None:
        if remark := self._brief.remark():
            note(remark)
        if stop := engine.last_stop:
            note(one_line(f"Stopped early ({stop.code}): {hints.render(stop.message)}" if stop.code else stop.message))
        note(f"{tally(self.counts)}." if self.counts else "No task was run.")


async def unfinished(engine: "AsyncEngine", filters: "Filters") -> Counter[Status]:
    """Of the loaded agents."""
    counts: Counter[Status] = Counter()
    for name in engine.agents:
        own: Filters = {"status": UNFINISHED_STATUSES, **filters, "agent": name}
        counts.update(await engine.counts(**own))
    return counts


async def _under_way(engine: "AsyncEngine", ids: Sequence[str], filters: "Filters") -> dict[Status, int]:
    counts = Counter(task.status for task in await engine.get_many(ids)) if ids else await unfinished(engine, filters)
    return {status: counts[status] for status in _UNDER_WAY if counts[status]}
