"""Names what has changed since a seal, and tells that from further work and from logged erasures and prunings.

It relies on the checks that `verify` makes anyway: that an erasure or a pruning is logged, that a mask only hides, and
that a row which has moved on fits its steps.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Table, select

from workflow.audit.checks import Breach
from workflow.audit.seal.additions import EarlierDecisions, LaterMasks, UndoMarks
from workflow.audit.seal.digests import (
    DIGEST_CHARS,
    NO_WORDS,
    Digests,
    EventDigests,
    OperationDigests,
    TaskDigests,
    views,
)
from workflow.audit.seal.file import SealFile
from workflow.common.errors import InputError
from workflow.database.connections import Database
from workflow.database.snapshots import snapshot, snapshots
from workflow.database.tables import events, identity, metadata, operations, steps, tasks
from workflow.features.retention.erasing import ERASE_COPY, is_erased_copy
from workflow.ledger.operation import NO_TASK
from workflow.loop.fold import MISFITS
from workflow.store.tasks import TaskRow, read_rows

CHANGED, REMOVED = "changed", "removed"

_KINDS: dict[Table, Callable[..., Any]] = {tasks: TaskDigests, events: EventDigests, operations: OperationDigests}


class Comparison:
    """The changes since a seal. Iterate over it for them, as breaches.

    The counts are of the sealed tasks that were erased, pruned or further masked since.
    """

    def __init__(self, database: Database, seal: SealFile) -> None:
        self._database, self.seal = database, seal
        self._digests = Digests(seal.header["columns"])
        self.erased = self.pruned = 0
        self.masked: set[str] = set()  # their ids
        self._moved_on: list[str] = []  # the operations that have a later version

    def __iter__(self) -> Iterator[Breach]:
        self.erased = self.pruned = 0
        self.masked, self._moved_on = set(), []
        with snapshots(self._database) as engine:
            with snapshot(engine) as connection:
                found = list(self._of_the_log(connection))
                decisions = EarlierDecisions(connection, self.seal.sealed_at)
            yield from found
            for name, sealed in self.seal.pages():
                with snapshot(engine) as connection:
                    found = list(self._page(connection, metadata.tables[name], sealed))
                yield from found
                for row in sealed:
                    if name == tasks.name:
                        decisions.found_task(*row[:2])
                    elif name == events.name:
                        decisions.found_event(row[0])
            yield from decisions.backdated()
            with snapshot(engine) as connection:
                masks, marks = LaterMasks(connection), UndoMarks(connection)
                found = [breach for id in sorted(self.masked) for breach in _checked(masks.unexplained(id), id, None)]
                found += [breach for id in self._moved_on for breach in _checked(marks.unexplained(id), None, id)]
            yield from found

    def _of_the_log(self, connection: Connection) -> Iterator[Breach]:
        header, (worded_by, found) = self.seal.header, views(connection)
        if connection.scalar(select(identity.c.id)) != header["log"]:
            message = f"This is not the log that {self.seal.path} was made of. Check --db, since it has another id."
            yield Breach(CHANGED, None, message)
        for name, sealed in header["views"].items():
            if name not in found:
                yield Breach(REMOVED, None, f"The view {name} is gone.")
            elif worded_by == header["views_of"] and found[name] != sealed:
                yield Breach(CHANGED, None, f"The view {name} has been redefined.")
        for name, columns in header["columns"].items():
            if not (name in metadata.tables and set(columns) <= set(metadata.tables[name].c.keys())):
                raise InputError(f"{self.seal.path} was made by a newer release. Upgrade the package.")

    def _page(self, connection: Connection, table: Table, sealed: Sequence[Sequence[Any]]) -> Iterator[Breach]:
        found = {row[0]: row for row in self._digests.rows(connection, table, [row[0] for row in sealed])}
        kind: Callable[..., Any] = _KINDS.get(table, lambda *row: row)
        differing = [(then, now) for row in sealed if (now := found.get(row[0])) != (then := kind(*row))]
        if table is tasks:
            for then, now in differing:
                yield from self._task(connection, then, now)
        elif table is operations or table is events:
            owners = read_rows(connection, list({then[1] for then, _ in differing if then[1]}))
            for then, now in differing:
                if table is events:
                    yield from self._event(then, now, owners.get(then[1]))
                else:
                    yield from self._operation(connection, then, now, owners.get(then[1]))
        else:
            for then, now in differing:
                yield Breach(CHANGED if now else REMOVED, None, f"The row {then[0]} of {table.name} {_how(now)}.")

    def _task(self, connection: Connection, then: TaskDigests, now: TaskDigests | None) -> Iterator[Breach]:
        if now is None:
            yield Breach(REMOVED, then.id, "The task is gone.")
            return
        is_erased = then.erased_at is None and now.erased_at is not None
        is_pruned = then.prune_id is None and now.prune_id is not None
        self.pruned += is_pruned
        self.erased += is_erased and not is_pruned
        has_moved_on = now.last_seq > then.last_seq and then.erased_at is None
        if now.later_masks not in (None, then.later_masks):
            self.masked.add(then.id)
        # An unfinished task may join a batch, and `verify` checks that this was logged.
        is_same_submission = now.submission == then.submission or (
            then.ending is None and self._digests.submission_with_no_batch(connection, then.id) == then.submission
        )
        if (
            not is_same_submission
            or not (is_erased or (now.erased_at == then.erased_at and (is_pruned or now.erasable == then.erasable)))
            or not (is_pruned or now.prune_id == then.prune_id)
            or not (has_moved_on or (now.last_seq == then.last_seq and then.ending in (None, now.ending)))
        ):
            yield Breach(CHANGED, then.id, "The task's row has changed.")
        if is_pruned:
            return
        kept = {each[:DIGEST_CHARS]: each[DIGEST_CHARS:] for each in now.steps}
        for seq, sealed in enumerate(then.steps, 1):
            words = kept.get(sealed[:DIGEST_CHARS])
            if words is None:
                exists = connection.scalar(select(steps.c.seq).where(steps.c.task_id == then.id, steps.c.seq == seq))
                yield Breach(CHANGED if exists else REMOVED, then.id, f"The step {_how(exists)}.", seq)
            elif words != sealed[DIGEST_CHARS:] and not (
                words == NO_WORDS if now.erased_at is not None else _is_an_erased_copy(connection, then.id, seq)
            ):
                yield Breach(CHANGED, then.id, "The step's content has changed.", seq)

    def _event(self, then: EventDigests, now: EventDigests | None, task: TaskRow | None) -> Iterator[Breach]:
        if now is None:
            is_explained = task is not None and task.prune_id is not None
        else:
            is_erased = task is not None and task.erased_at is not None and then.action != "erase"
            is_explained = now.kept == then.kept and (now.words == then.words or (is_erased and now.words == NO_WORDS))
            if then.task_id and now.later_masks not in (None, then.later_masks):
                self.masked.add(then.task_id)
        if not is_explained:
            message = f"The {then.action} that was logged as event {then.id} {_how(now)}."
            yield Breach(CHANGED if now else REMOVED, then.task_id, message, None, then.operation_id)

    def _operation(
        self, connection: Connection, then: OperationDigests, now: OperationDigests | None, task: TaskRow | None
    ) -> Iterator[Breach]:
        if now is None or not _follows(connection, then, now, task):
            message = f"The operation {_how(now)}."
            yield Breach(CHANGED if now else REMOVED, then.task_id or None, message, None, then.id)
            return
        if now.version > then.version:
            self._moved_on.append(then.id)
        if then.success and now.shown not in (NO_WORDS, then.shown):
            self.masked.add(then.task_id)


def _checked(check: Iterator[Breach], task_id: str | None, operation_id: str | None) -> Iterator[Breach]:
    """The breaches that a check finds. The rows that it reads may have been tampered with."""
    try:
        yield from check
    except MISFITS:
        message = "What was added since the seal cannot be checked, since a row that should bear it out is damaged."
        yield Breach(CHANGED, task_id, message, None, operation_id)


def _follows(connection: Connection, then: OperationDigests, now: OperationDigests, task: TaskRow | None) -> bool:
    """Whether further work, an erasure or a new mask could have made the sealed operation into the present one."""
    if now.name != then.name or then.likeness not in (None, now.likeness) or then.success not in (None, now.success):
        return False
    if now.version < then.version or (now.version == then.version and now.state != then.state):
        return False
    # Only an undo that is tried again raises the version and changes nothing else.
    undo = select(operations.c.undo_id).where(operations.c.id == now.id)
    if now.version > then.version and now.state == then.state and connection.scalar(undo) is None:
        return False
    if now.version > then.version and then.success is None:
        return True
    if task is not None and task.erased_at is not None and now.result == now.shown == NO_WORDS:
        return True
    if now.task_id == NO_TASK and now.result == now.shown == NO_WORDS:
        # It is erased with a task that was given it, and a pruning leaves no sign of which that was.
        return connection.scalar(select(tasks.c.id).where(tasks.c.erased_at.is_not(None)).limit(1)) is not None
    return now.result == then.result and (now.shown == then.shown or _was_masked_again(connection, then.task_id))


def _was_masked_again(connection: Connection, task_id: str) -> bool:
    return any(
        connection.scalar(select(table.c.at).where(table.c.task_id == task_id, table.c.first_shown.is_not(None)))
        for table in (steps, events)
    )


def _is_an_erased_copy(connection: Connection, task_id: str, seq: int) -> bool:
    logged = (events.c.task_id == task_id) & (events.c.operation_id == steps.c.operation_id)
    query = select(steps.c.content).join(events, logged & (events.c.action == ERASE_COPY))
    query = query.where(steps.c.task_id == task_id, steps.c.seq == seq, steps.c.status == "replayed")
    cleared = (steps.c[name].is_(None) for name in ("masked", "message", "trace"))
    return is_erased_copy(connection.scalar(query.where(*cleared)) or "")


def _how(still_there: object) -> str:
    return "has changed" if still_there else "is gone"
