"""One operation, with what touched it."""

from dataclasses import replace

from starlette.responses import Response

from workflow.audit.needs import needs_of_operation
from workflow.audit.operation_history import OperationHistory, read_calls, read_operation_history
from workflow.audit.undone import read_undoing, read_undone_by
from workflow.common.errors import NotFound
from workflow.features.children.tasks import child_of
from workflow.ledger.operation import PENDING
from workflow.ledger.storage import read_operation
from workflow.loop.remedies import ways_to_deliver
from workflow.store.tasks import matching
from workflow.ui.access import VIEW
from workflow.ui.choices import cases_of
from workflow.ui.paging import Page
from workflow.ui.task_page import CALLS_A_PAGE
from workflow.ui.visit import Visit


def page(visit: Visit) -> Response:
    history = seen_history(visit, id := visit.required("id"))
    callers = Page(history.callers, CALLS_A_PAGE, visit.number("calls"))
    seen = visit.seen(task_id for task_id, _ in callers.items)
    connection, owner = visit.connection, history.operation and history.operation["task_id"]
    child = child_of(connection, id)
    operation = read_operation(connection, id, visit.now)
    awaiting = operation.awaiting if operation and operation.status is PENDING and not child else None
    undoes = read_undone_by(connection, id)
    seen |= visit.seen([child, *(task_id for _, task_id in undoes)])
    return visit.render(
        "operation",
        child=child,
        # A child's answer is its operation's result, and each caller's output.
        is_withheld=child is not None and child not in seen,
        awaiting=awaiting,
        ways=ways_to_deliver(id),
        undoing=read_undoing(connection, id, visit.row(owner) if owner else None),
        undoes=[undone for undone, task_id in undoes if task_id in seen],
        id=id,
        history=history,
        operation=history.operation,
        page=callers,
        calls=read_calls(connection, id, [each for each in callers.items if each[0] in seen]),
        size=CALLS_A_PAGE,
        cases=cases_of(visit, needs_of_operation(connection, id, CALLS_A_PAGE)),
    )


def seen_history(visit: Visit, id: str) -> OperationHistory:
    """The history, without what other tasks than the viewer's did. An operation goes by its own task.

    Its `callers` are those in scope, and `may` is yet to be asked about them. Raises NotFound.
    """
    history = read_operation_history(visit.connection, id, CALLS_A_PAGE)
    in_scope = {row.id for row in matching(visit.connection, {task_id for task_id, _ in history.callers}, visit.scope)}
    callers = [each for each in history.callers if each[0] in in_scope]
    seen = visit.seen(row["task_id"] for row in (*history.attempts, *history.decisions))
    if history.operation is None:
        is_seen = bool(visit.seen([*seen, *(task_id for task_id, _ in callers[:CALLS_A_PAGE])]))
    elif owner := history.operation["task_id"]:
        is_seen = bool(visit.seen([owner]))
    else:  # it was put back after a restore
        is_seen = not visit.is_scoped and visit.viewer.may(VIEW, None)
    if not is_seen:
        raise NotFound(f"There is no operation {id} for you to see. Search for it, or for its key.")
    return replace(
        history,
        callers=callers,
        attempts=[row for row in history.attempts if row["task_id"] in seen],
        decisions=[row for row in history.decisions if row["task_id"] in seen or not row["task_id"]],
    )
