"""Puts back operations that a rewound log has forgotten, on the word of another log or of another system."""

from collections.abc import Sequence

from sqlalchemy import Connection

from workflow.common.clock import Moment
from workflow.common.codes import Verdict
from workflow.common.text import Json
from workflow.database.tables import events
from workflow.ledger import waiters
from workflow.ledger.identity import undo_id
from workflow.ledger.operation import (
    NO_TASK,
    SUCCEEDED,
    Doubt,
    Event,
    Operation,
    Recall,
    Refused,
    Rewind,
    Start,
    Undo,
    must,
    transition,
)
from workflow.ledger.storage import lock_operation, store_operation, verdict_event


def is_news(found: Operation, stored: Operation | None) -> bool:
    """Whether `found`, which has succeeded or is unsettled, says more than the log does."""
    if stored is None:
        return True
    return stored.status is not SUCCEEDED and (found.status is SUCCEEDED or found.attempt > stored.attempt)


def refusal_after(rewind: Rewind, operation: Operation, event: Event, now: Moment) -> Refused | None:
    """An attempt that is unsettled in the backup may have been followed by another, which can still land."""
    if not operation.unsettled:
        return None
    attempt = Start(operation.task_id, operation.call_id, operation.policy)
    after = transition(must(transition(operation, Doubt(attempt, rewind), now)), event, now)
    return after if isinstance(after, Refused) else None


def put_back(connection: Connection, operations: Sequence[Operation], by: str, signed: Json, now: Moment) -> None:
    """`signed` has the fields of an event that say who decided, and why."""
    for found in sorted(operations, key=lambda each: each.id):
        stored = lock_operation(connection, found.id, now)
        if not is_news(found, stored):
            continue
        before = stored or Operation(found.id, found.tenant, found.tool, found.likeness)
        shown = {"key": found.key, "digest": found.digest, "sensitive": found.sensitive}
        attempt = Start(NO_TASK, None, found.policy, None, "", found.reconcilable, **shown)
        if found.status is SUCCEEDED:
            after = must(transition(before, Recall(attempt, f"operator:{by}", found.result), now))
            event = verdict_event(after, Verdict.APPLIED, by, signed["message"])
            if after.task_id == NO_TASK:  # no erasure could reach a result in this event
                event |= {"task_id": None, "content": None, "masked": None}
            connection.execute(events.insert().values(signed | event))
        else:
            after = must(transition(before, Doubt(attempt, Rewind(0, now)), now))
        store_operation(connection, after)
        waiters.wake(connection, after.id)


def mark_undone(connection: Connection, operation_ids: Sequence[str], now: Moment) -> None:
    """Does for each what the start of its forgotten undo had done."""
    for operation_id in sorted(operation_ids):
        if (target := lock_operation(connection, operation_id, now)) and target.undo_id is None:
            store_operation(connection, must(transition(target, Undo(undo_id(operation_id)), now)))
