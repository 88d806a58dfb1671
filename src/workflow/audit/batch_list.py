"""Batches as far as a scope shows them. A batch's limits and spending are shown only with all of its tasks."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from workflow.audit.spending import Spent
from workflow.common.codes import FINISHED, Status
from workflow.database.tables import tasks
from workflow.features.batches import named_batches
from workflow.features.batches.control import status_of
from workflow.features.batches.named_batches import BatchRow
from workflow.store.query import TaskQuery


class ShownBatch(NamedTuple):
    name: str
    status: str  # as in `Batch`
    counts: Counter[Status]  # of its tasks in scope
    created_at: float
    hold: str | None  # the code of what holds it
    whole: BatchRow | None  # None if any of its tasks is out of scope

    @property
    def unfinished(self) -> int:
        return sum(count for status, count in self.counts.items() if status not in FINISHED)

    @property
    def spent(self) -> Spent | None:
        return self.whole and Spent(self.whole.responses, self.whole.unpriced, self.whole.cost)


def read_batches(connection: Connection, scope: TaskQuery, names: Collection[str] | None = None) -> list[ShownBatch]:
    """The newest first. A scope leaves out those that have no task in it."""
    rows = named_batches.read_all(connection) if names is None else [*named_batches.read(connection, names).values()]
    is_chosen, conditions = (
        tasks.c.batch.is_not(None) if names is None else tasks.c.batch.in_(names),
        scope.conditions(),
    )
    groups = (tasks.c.batch, tasks.c.status)
    counted = select(*groups, func.count(), func.min(tasks.c.created_at)).where(is_chosen, *conditions)
    counts, firsts = defaultdict[str, Counter[Status]](Counter), dict[str, float]()
    for name, status, count, first in connection.execute(counted.group_by(*groups)):
        counts[name][Status(status)], firsts[name] = count, min(first, firsts.get(name, first))
    partial = set()
    if conditions:
        rows = [row for row in rows if row.name in counts]
        sizes = connection.execute(select(tasks.c.batch, func.count()).where(is_chosen).group_by(tasks.c.batch))
        partial = {name for name, size in sizes if size != counts[name].total()}
    found = []
    for row in rows:
        whole, hold, own = None if row.name in partial else row, row.hold, counts[row.name]
        created_at = row.created_at if whole else firsts[row.name]
        found.append(ShownBatch(row.name, status_of(row, own), own, created_at, hold and hold.code, whole))
    return sorted(found, key=lambda each: (-each.created_at, each.name))


def read_held(connection: Connection, query: TaskQuery) -> list[ShownBatch]:
    """The batches that are paused or over their budgets, and have an unfinished task among these."""
    held = [row.name for row in named_batches.read_all(connection) if row.hold]
    return [each for each in read_batches(connection, query, held) if each.unfinished] if held else []
