"""Finds the effects of a row's tasks that have been undone since, so that no result claims them.

It goes by the operations, and so sees an undo whoever ran it: the engine, another task's model or a direct call.
"""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, select

from workflow.common.codes import Role, Status
from workflow.common.paging import in_pages
from workflow.database.tables import operations, steps
from workflow.ledger.operation import FAILED, SUCCEEDED
from workflow.log.codec import Kind
from workflow.log.steps import OutputStatus
from workflow.store.tasks import PAGE, descendants

# By the id of an operation or of a child task: what follows the effect's name, which is nothing if it is surely gone.
Undone = dict[str, str]

_UNSETTLED = " [undo not settled]"
_OF_A_CHILD = " [some or all of its effects]"

_undos = operations.alias("undos")
_UNDOS_OF_RESULTS = (
    select(steps.c.task_id, steps.c.operation_id, _undos.c.status)
    .join_from(steps, operations, operations.c.id == steps.c.operation_id)
    .join(_undos, _undos.c.id == operations.c.undo_id)
    .where(steps.c.kind == Kind.FUNCTION_CALL_OUTPUT.value, steps.c.status != OutputStatus.ERROR.value)
    .where(_undos.c.status != FAILED.value)
)


def read_undone(connection: Connection, task_ids: Sequence[str]) -> dict[str, Undone]:
    """What each task was told had succeeded, and no longer stands or may not. Tasks with none are left out."""
    # A child that failed may have undone itself, but its caller was never told that it had succeeded.
    started = descendants(connection, task_ids)
    children = [row for row in started if row.role == Role.CHILD and row.status == Status.COMPLETED]
    found: defaultdict[str, Undone] = defaultdict(dict)
    for ids in in_pages([*task_ids, *(child.id for child in children)], PAGE):
        for task_id, operation_id, status in connection.execute(_UNDOS_OF_RESULTS.where(steps.c.task_id.in_(ids))):
            found[task_id][operation_id] = "" if status == SUCCEEDED else _UNSETTLED
    for child in reversed(children):  # the deepest first
        if child.id in found and child.caller_id:
            found[child.caller_id][child.id] = _OF_A_CHILD
    return dict(found)
