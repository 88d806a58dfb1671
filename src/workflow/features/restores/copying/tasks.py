"""Copies tasks, each whole, and events."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection, Table, func, select, text, tuple_

from workflow.common.codes import Decision, Status
from workflow.common.errors import Command, DatabaseError
from workflow.common.paging import in_pages
from workflow.common.text import Json
from workflow.database import bulk, guards, queue
from workflow.database.tables import events, job_requests, live_text, steps, tasks
from workflow.features.restores.copying.comparison import Comparison, Event, WholeTask, count_shared, read_whole
from workflow.features.restores.copying.rows import counterparts, rows_with
from workflow.features.retention.erasing import is_erased_copy
from workflow.features.retention.pruning import PRUNE
from workflow.log.codec import Kind
from workflow.store.tasks import PAGE

_IS_OWNER = text("SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = CAST('workflow_steps' AS regclass)")
_NEXT_EVENT = text("SELECT setval(pg_get_serial_sequence('workflow_events', 'id'), :last)")


class TaskCopier:
    """Call `copy`, and then `close`. The append-only triggers are lifted only if a stored row has to go."""

    def __init__(self, damaged: Connection, restored: Connection, found: Comparison) -> None:
        self._damaged, self._restored, self._found = damaged, restored, found
        self._is_unguarded = False
        self.counts = Counter[str]()  # of the tasks, cancellations, denials and erasures that are news
        self.pruned = set[str]()
        self._marked = Counter[int]()  # how many of the copied tasks name each pruning

    def copy(self, operations: Collection[str], taken_back: Sequence[Event]) -> None:
        """`operations` were copied. Their events come with them, even where their task stays as it is."""
        found = self._found
        wanted = [
            (theirs, ours)
            for theirs, ours in found.events
            if (theirs.task_id not in found.kept or theirs.operation_id in operations)
            and (ours is None or (ours.words != theirs.words and theirs.task_id not in found.erased))
        ]
        ids = self._ids_for(wanted)
        for page in in_pages(found.taken, PAGE):
            self._copy_tasks(page, ids)
        for page in in_pages(found.dropped, PAGE):
            self._delete(
                steps, [(step["task_id"], step["seq"]) for step in rows_with(self._restored, steps.c.task_id, page)]
            )
            self._restored.execute(tasks.delete().where(tasks.c.id.in_(page)))
        gone = [*taken_back, *(each for each in found.own_events if each.task_id in self.pruned)]
        self._delete(events, [(each.id,) for each in (*gone, *(ours for _, ours in wanted if ours))])
        for event_ids in in_pages([theirs.id for theirs, _ in wanted], PAGE):
            rows = rows_with(self._damaged, events.c.id, event_ids)
            for row in (each for each in rows if each["action"] == PRUNE):
                row["status"] = f"tasks: {self._marked[row['id']]}"  # less those that stay as they are
            bulk.add(self._restored, events, [row | {"id": ids[row["id"]]} for row in rows])

    def close(self) -> None:
        if self._is_unguarded:
            guards.restore_guards(self._restored)

    def _ids_for(self, wanted: Sequence[tuple[Event, Event | None]]) -> dict[int, int]:
        """Each event's id in the restored log. It keeps its own if that is free, so that a seal still holds."""
        found = self._found
        ids = {theirs.id: ours.id for theirs, ours in found.events if ours}
        in_use = {*ids.values(), *(each.id for each in found.own_events)}
        last = max((*in_use, *(theirs.id for theirs, _ in found.events)), default=0)
        for theirs in (theirs for theirs, ours in wanted if ours is None):
            last += theirs.id in in_use
            ids[theirs.id] = last if theirs.id in in_use else theirs.id
        if last and self._restored.dialect.name == "postgresql":
            drawn = select(func.nextval(func.pg_get_serial_sequence(events.name, "id")))
            if self._restored.execute(drawn).scalar_one() < last:
                self._restored.execute(_NEXT_EVENT, {"last": last})
        return ids

    def _copy_tasks(self, ids: Sequence[str], event_ids: Mapping[int, int]) -> None:
        restored, later = self._restored, rows_with(self._damaged, tasks.c.id, ids)
        earlier = {
            each.row["id"]: each for each in read_whole(restored, [*filter(None, counterparts(restored, tasks, later))])
        }
        rows, added, removed, requests = list[Json](), list[Json](), list[Json](), list[Json]()
        for theirs in read_whole(self._damaged, later):
            row, ours = dict(theirs.row), earlier.get(theirs.row["id"])
            stored, shared = (ours.steps, count_shared(theirs, ours)) if ours else ([], 0)
            staying = [old for old, new in zip(stored[:shared], theirs.steps, strict=False) if _stays(old, new)]
            seqs = {step["seq"] for step in staying}
            added += [step for step in theirs.steps if step["seq"] not in seqs]
            removed += [step for step in stored if step["seq"] not in seqs]
            requests += theirs.requests
            self._count(theirs, ours, shared)
            if row["prune_id"] is not None:
                self.pruned.add(row["id"])
                self._marked[row["prune_id"]] += 1
                row["prune_id"] = event_ids.get(row["prune_id"], row["prune_id"])
            if ours:  # a worker that holds the task here must no longer write to it
                row["token"] = max(row["token"], ours.row["token"] + (ours.row["worker"] is not None))
            rows.append(row)
        self._delete(steps, [(step["task_id"], step["seq"]) for step in removed])
        for table in job_requests, live_text:
            restored.execute(table.delete().where(table.c.task_id.in_(ids)))
        bulk.put(restored, tasks, rows)
        bulk.add(restored, steps, added)
        bulk.add(restored, job_requests, requests)
        if held := [row["id"] for row in rows if row["worker"] is not None]:
            queue.requeue(restored, select(tasks.c.id).where(tasks.c.id.in_(held)))

    def _count(self, theirs: WholeTask, ours: WholeTask | None, shared: int) -> None:
        row, before = theirs.row, ours.row if ours else {}
        self.counts["tasks"] += row["id"] in self._found.advanced
        self.counts["cancellations"] += row["status"] == Status.CANCELLED != before.get("status")
        self.counts["denials"] += sum(
            (s["kind"], s["name"]) == (Kind.DECISION, Decision.DENY) for s in theirs.steps[shared:]
        )
        self.counts["erasures"] += row["erased_at"] is not None and before.get("erased_at", 0) is None

    def _delete(self, table: Table, keys: Sequence[tuple[object, ...]]) -> None:
        if keys and not self._is_unguarded:
            self._lift_guards()
        for page in in_pages(keys, PAGE):
            first = next(iter(table.primary_key)).in_({key[0] for key in page})  # so that SQLite uses the index
            self._restored.execute(table.delete().where(first, tuple_(*table.primary_key).in_(page)))

    def _lift_guards(self) -> None:
        if guards.broken_guards(self._restored):  # making them anew would wipe out that evidence
            raise DatabaseError(
                "The append-only triggers are missing or changed. Nothing was changed. Restore them with:",
                Command("db upgrade"),
            )
        if self._restored.dialect.name == "postgresql" and not self._restored.scalar(_IS_OWNER):
            raise DatabaseError(
                "Stored steps have to be replaced, which only the owner of the log's tables may do. Nothing was "
                "changed. Run this again as that role."
            )
        guards.drop_guards(self._restored)
        self._is_unguarded = True


def _stays(ours: Json, theirs: Json) -> bool:
    """Whether a step that both logs have is the same in both, or hides more in the restored one."""
    if ours == theirs or ours["content"] is None or theirs["content"] is None:
        return ours == theirs
    if ours["content"] != theirs["content"]:
        return is_erased_copy(ours["content"])
    return theirs["first_shown"] is None
