"""Makes an erasure in either log hold for what the other had. It follows the copy, and can be made again."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

from sqlalchemy import Connection, select

from workflow.common.codes import FINISHED, Decision
from workflow.common.errors import DecisionRefused
from workflow.common.paging import in_pages
from workflow.database.store import Store
from workflow.database.tables import events
from workflow.features.retention import erasing
from workflow.features.retention.erasing import ERASE, Erasure
from workflow.store.decisions import Author, Decisions, TaskDecision
from workflow.store.tasks import PAGE, TaskRow, descendants, read_rows

_ENDED = "It had been erased in the other log."


def erase_again(
    damaged: Store, restored: Store, ids: Collection[str], decisions: Decisions, author: Author
) -> list[Erasure]:
    """Erase those of these tasks that either log has erased, and the tasks that they started."""
    own, later = (log.read(partial(read_rows, ids=sorted(ids))) for log in (restored, damaged))
    erased = [row for row in own.values() if row.erased_at or (row.id in later and later[row.id].erased_at)]
    _cancel_unfinished(restored, decisions, erased, author)
    # Read second, since a cancellation starts a notice, which would contradict how the task was said to have ended.
    started = [
        row for page in in_pages(erased, PAGE) for row in restored.read(partial(descendants, ids=[r.id for r in page]))
    ]
    _cancel_unfinished(restored, decisions, started, author)
    rows = sorted({row.id: row for row in [*erased, *started]}.values(), key=lambda row: row.created_at, reverse=True)

    first = damaged.read(partial(_signers, ids=[row.id for row in rows], author=author))
    done: list[Erasure] = []
    for signer, alike in groupby(rows, key=lambda row: first.get(row.id, author)):
        done += erasing.erase(restored, alike, signer)
    # With no task, this still removes from SQLite's files the rows that the copy replaced.
    return done or list(erasing.erase(restored, [], author))


def _signers(connection: Connection, ids: Sequence[str], author: Author) -> dict[str, Author]:
    """Who erased each of these tasks, and why. Pruning deletes that record."""
    logged = select(events.c.task_id, events.c.actor, events.c.message).where(events.c.action == ERASE)
    found = (connection.execute(logged.where(events.c.task_id.in_(page))).all() for page in in_pages(ids, PAGE))
    return {id: replace(author, by=by, reason=reason) for page in found for id, by, reason in page}


def _cancel_unfinished(restored: Store, decisions: Decisions, rows: list[TaskRow], author: Author) -> None:
    """To run one again would send its erased words to the model."""
    for row in rows:
        if row.status not in FINISHED:
            with suppress(DecisionRefused):  # a child is cancelled along with its caller
                cancel = TaskDecision(row.id, Decision.CANCEL, replace(author, reason=_ENDED))
                restored.write(partial(decisions.apply, decision=cancel)).result()
