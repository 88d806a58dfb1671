"""Erases from a restored log what had been erased or pruned in the log that it replaces."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

from workflow.common.codes import FINISHED, Decision, Role
from workflow.common.errors import DecisionRefused
from workflow.common.paging import in_pages
from workflow.database.store import Store
from workflow.features.restores import rewinds
from workflow.features.retention import erasing
from workflow.features.retention.erasing import Erasure
from workflow.store.decisions import Author, Decisions, TaskDecision
from workflow.store.tasks import PAGE, Selection, TaskRow, descendants, pages, read_rows

_ENDED = "It had ended, and was erased, after the backup."


def erase_again(
    damaged: Store, restored: Store, decisions: Decisions, author: Author | None
) -> tuple[int, list[Erasure]]:
    """Returns how many tasks it erased, and those that it could not. With no author, it changes nothing."""
    rows = _come_back(damaged, restored)
    if author is None:
        return len(rows), []
    _cancel_unfinished(restored, decisions, rows, author)
    # The damaged log has told other systems how each of these ended, and a cancellation's notice would contradict it.
    notices = [
        row
        for page in in_pages(rows, PAGE)
        for row in restored.read(partial(descendants, ids=[each.id for each in page]))
        if row.role == Role.NOTICE and row.status not in FINISHED
    ]
    _cancel_unfinished(restored, decisions, notices, author)
    rows = [*{row.id: row for row in [*notices, *rows]}.values()]

    first = damaged.read(partial(rewinds.erasures_of, ids=[row.id for row in rows]))
    copied = damaged.read(rewinds.erased_with_copies)
    done: list[Erasure] = []
    for (made, with_copies), alike in groupby(rows, key=lambda row: (first.get(row.id), row.id in copied)):
        signer = replace(author, by=made.by, reason=made.reason) if made else author
        done += erasing.erase(restored, alike, signer, with_copies=with_copies)
    return sum(each.outcome == "erased" for each in done), [each for each in done if each.outcome == "refused"]


def _come_back(damaged: Store, restored: Store) -> list[TaskRow]:
    """The restored log's rows, the newest first."""
    found: list[TaskRow] = []
    for page in pages(damaged, Selection(with_pruned=True), newest_first=True):
        erased = [row.id for row in page if row.erased_at is not None]
        kept = restored.read(partial(read_rows, ids=erased))
        found += [kept[id] for id in erased if id in kept and kept[id].erased_at is None]
    return found


def _cancel_unfinished(restored: Store, decisions: Decisions, rows: list[TaskRow], author: Author) -> None:
    """To run one again would send its erased words to the model."""
    for row in rows:
        if row.status not in FINISHED:
            with suppress(DecisionRefused):  # a child is cancelled along with its caller
                cancel = TaskDecision(row.id, Decision.CANCEL, replace(author, reason=_ENDED))
                restored.write(partial(decisions.apply, decision=cancel)).result()
