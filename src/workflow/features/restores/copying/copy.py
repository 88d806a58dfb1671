"""The transaction itself. Workers see the log before it or after it, and a recovery that is killed changes nothing."""

from collections import Counter
from dataclasses import dataclass, field

from sqlalchemy import Connection, select, text

from workflow.common.paging import in_pages
from workflow.database import queue
from workflow.database.tables import operations
from workflow.features.restores import lost_writes
from workflow.features.restores.copying import forks
from workflow.features.restores.copying.comparison import Comparison, compare
from workflow.features.restores.copying.damaged_log import DamagedLog
from workflow.features.restores.copying.operations import OperationMerger
from workflow.features.restores.copying.other_tables import copy_other_tables
from workflow.features.restores.copying.tasks import TaskCopier
from workflow.features.restores.findings import RECOVER
from workflow.features.threads.threads import let_in_where_none_runs
from workflow.ledger import waiters
from workflow.ledger.identity import child_ids
from workflow.ledger.storage import DELIVER
from workflow.store.decisions import Author, Decisions
from workflow.store.tasks import PAGE

_ALONE = text("LOCK TABLE workflow_tasks, workflow_operations, workflow_events IN EXCLUSIVE MODE")
# A log that has just been restored has no statistics, and Postgres would then read a whole table for each page.
_BY_INDEX = text("SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)")


@dataclass(slots=True)
class Copied:
    """What was news to the restored log."""

    counts: Counter[str] = field(default_factory=Counter)  # see `TaskCopier`
    effects: set[str] = field(default_factory=set)
    unsettled: set[str] = field(default_factory=set)
    changed_here: set[str] = field(default_factory=set)  # the tasks of which the restored log has, or quotes, something


def copy_log(restored: Connection, log: DamagedLog, decisions: Decisions, author: Author) -> Copied:
    if restored.dialect.name == "postgresql":
        restored.execute(_ALONE)
    with log.reading() as damaged:
        for connection in (each for each in (damaged, restored) if each.dialect.name == "postgresql"):
            connection.execute(_BY_INDEX)
        found = compare(damaged, restored)
        new_forks, cancelled = forks.new_forks(restored, found), {step["task_id"] for step in found.decisions}
        taken_back = [e for e in found.own_events if e.action == DELIVER and child_ids(e.operation_id) & cancelled]
        merger, copier = OperationMerger(damaged, restored, found, author.now), TaskCopier(damaged, restored, found)
        copy_other_tables(damaged, restored, found, author.now)
        merger.copy(new_forks, {event.operation_id or "" for event in taken_back})
        copier.copy(merger.merge.copied, taken_back)
        copier.close()
        merger.put_back(author)
        news = [theirs.id for theirs, ours in found.events if ours is None and theirs.action == RECOVER]
        lost_writes.note_lost(restored, [*merger.merge.lost_writes, *lost_writes.made_again_in(damaged, news)], author)
    # The copied tasks have yet to hear of what was settled in the restored log.
    for event in found.own_events:
        if event.operation_id and event.task_id and event.action != RECOVER:
            waiters.wake(restored, event.operation_id)
            if event.action == DELIVER:
                waiters.wake_owner(restored, event.task_id)
    findings = [*merger.merge.findings, *forks.decide_again(restored, found.decisions, decisions, author)]
    findings += forks.block_forks(restored, found, new_forks, author)
    findings += forks.block_outdated_undos(restored, found, new_forks, author)
    findings += forks.block_overtaken(restored, found, decisions, author)
    let_in_where_none_runs(restored, author.by, author.now)
    for each in findings:
        each.log(restored, author)
    queue.notify(restored)
    changed_here = found.kept.keys() | {event.task_id for event in found.own_events if event.task_id}
    to_erase = (changed_here - copier.pruned) | _quoted_here(restored, found)
    return Copied(copier.counts, merger.merge.effects, merger.merge.unsettled, to_erase)


def _quoted_here(restored: Connection, found: Comparison) -> set[str]:
    """The tasks whose results or history the kept tasks may hold. The damaged log's erasures never reached those."""
    owners = select(operations.c.task_id)
    pages = (restored.scalars(owners.where(operations.c.id.in_(page))) for page in in_pages(found.named, PAGE))
    return {id for page in pages for id in page} | found.built_on
