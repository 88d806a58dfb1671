"""Erases the copies of a task's results that replays gave to other tasks.

Those tasks may be other people's, so they keep all else. Each copy becomes what a replay would be told today.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, literal_column, select

from workflow.common.paging import in_pages
from workflow.common.text import loads
from workflow.database.tables import events, operations, steps, tasks
from workflow.ledger import envelope
from workflow.store.decisions import Author
from workflow.store.tasks import PAGE

ERASE_COPY = "erase_copy"
ERASED_DATA = envelope.unavailable("was erased")


class Copy(NamedTuple):
    task_id: str
    seq: int
    operation_id: str
    owner: str  # the task whose result it is
    content: str


def find_copies(connection: Connection, owners: Sequence[str]) -> list[Copy]:
    plans = steps.alias("plans")
    own = select(plans.c.operation_id).where(plans.c.task_id.in_(owners)).correlate(None)
    query = (
        select(steps.c.task_id, steps.c.seq, operations.c.id, operations.c.task_id, steps.c.content)
        .select_from(operations)
        # Plans are indexed by their operation, and outputs are not.
        .join(plans, (plans.c.operation_id == operations.c.id) & (plans.c.kind == literal_column("'tool_planned'")))
        .join(steps, (steps.c.task_id == plans.c.task_id) & (steps.c.call_id == plans.c.call_id))
        .where(operations.c.id.in_(own), operations.c.task_id.in_(owners), steps.c.task_id.not_in(owners))
        .where(steps.c.status == "replayed", steps.c.operation_id == operations.c.id, steps.c.content.is_not(None))
    )
    found = {Copy(*row) for row in connection.execute(query).all()}
    return sorted(copy for copy in found if not is_erased_copy(copy.content))


def is_erased_copy(content: str) -> bool:
    return content.endswith(envelope.DATA_KEY + ERASED_DATA + envelope.SUCCESS_TAIL)


def erase_copies(connection: Connection, copies: Sequence[Copy], author: Author) -> None:
    holders, erased = sorted({copy.task_id for copy in copies}), set[str]()
    for ids in in_pages(holders, PAGE):
        page = select(tasks.c.id, tasks.c.erased_at).where(tasks.c.id.in_(ids))
        locked = connection.execute(page.order_by(tasks.c.id).with_for_update()).all()
        erased |= {row.id for row in locked if row.erased_at is not None}
    for copy in (each for each in copies if each.task_id not in erased):
        event = author.event(ERASE_COPY) | {"task_id": copy.task_id, "operation_id": copy.operation_id}
        connection.execute(events.insert().values(event | {"message": f"Task {copy.owner} was erased."}))
        content = envelope.success(ERASED_DATA, call_id=loads(copy.content).get("call_id"), replayed=True)
        cleared = dict.fromkeys(("masked", "message", "trace", "first_shown"))
        step = steps.update().where(steps.c.task_id == copy.task_id, steps.c.seq == copy.seq)
        connection.execute(step.values(content=content, **cleared))
