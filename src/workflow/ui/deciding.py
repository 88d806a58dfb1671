"""One decision on a task: its form, the question that is asked once more, and what became of it.

All three have one address, which holds the `Mark`. No decision leads to a page with a button on it, so the second
click of a double click cannot decide something else.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from workflow.audit.decided import Decided, decided_since
from workflow.audit.needs import NeedKey
from workflow.common.codes import FINISHED, BlockReason, Decision, Role, Verdict
from workflow.common.errors import DecisionRefused, InputError
from workflow.common.text import loads
from workflow.engine.operator import Terms
from workflow.engine.pinned import PinnedOperator
from workflow.features.undo.decisions import UNDO, undos_of
from workflow.store.tasks import descendants
from workflow.ui.choices import MOVING, VERDICTS, Case, Choice, Mark, cause_of, effects_of, need_case, task_case
from workflow.ui.edits import edited, fields_of, has_edits
from workflow.ui.forms import Typed, reason_in
from workflow.ui.rendering import redirect
from workflow.ui.visit import Asking, Visit

_Apply = Callable[[PinnedOperator], object]
_TAKE_VERDICTS = (BlockReason.OUTCOME_UNKNOWN, BlockReason.TOOL_CHANGED)


def page(visit: Visit) -> Response:
    """The form, while it is still to be decided, and after that who decided what."""
    case = _shown_case(visit)
    return _form(visit, case, None, {}) if case and not _decided(visit) else _outcome(visit, 200)


def decide(asking: Asking, typed: Typed) -> Response:
    with asking.visit() as visit:
        prepared = _prepared(visit, typed)
        if isinstance(prepared, Response):
            return prepared
    case, apply = prepared
    try:
        with PinnedOperator(asking.store) as operator:
            apply(operator)
    except (DecisionRefused, InputError) as error:
        with asking.visit() as visit:
            return _refused(visit, typed, cause_of(error))
    with asking.visit() as visit:
        # A scope may hold only what waits for a decision.
        return redirect(case.url) if visit.seen([case.task.id]) else visit.render("decided", **_NO_LONGER_SEEN)


_NO_LONGER_SEEN: dict[str, Any] = {"decided": [], "is_refused": False, "row": None, "undo": None, "batch": None}


def _prepared(visit: Visit, typed: Typed) -> Response | tuple[Case, _Apply]:
    """The decision that the form asks for, or the page that says why it is not made yet."""
    key, case = typed.get("choice", ""), _shown_case(visit)
    visit.required("at")
    if case is None or _decided(visit):
        return _outcome(visit, 409)
    if key in case.refusals:
        return _refused(visit, typed, case.refusals[key])
    if key in case.forbidden:
        raise HTTPException(403, "You may not make this decision. Ask whoever runs this site who may.")
    if (choice := case.choices.get(key)) is None:
        raise InputError("That is not a choice for this task. Open the task, and use one of its buttons.")
    if key in (Decision.CANCEL, UNDO):
        _require_children(visit, case.task.id, key)
    if key == Decision.CANCEL and typed.get(UNDO):
        _require_children(visit, case.task.id, UNDO)
    if choice.warning and typed.get("confirmed") != key:
        return _form(visit, case, choice, typed)
    try:
        return case, _decision(visit, case, key, typed)
    except InputError as error:
        return _refused(visit, typed, str(error), 400)


def _require_children(visit: Visit, id: str, action: str) -> None:
    """Raises HTTPException unless the viewer may do this to each child that it reaches. No page asks about so many."""
    family, reached = {id}, []
    for row in descendants(visit.connection, [id]):
        if row.role == Role.CHILD and row.caller_id in family:
            family.add(row.id)
            reached += [row.id] * (action == UNDO or row.status not in FINISHED)
    visit.seen(reached)  # at once
    if not all(visit.may(action, each) for each in reached):
        raise HTTPException(
            403, f"This would also {action} a child task that you may not {action}. Ask whoever runs this site who may."
        )


def _decision(visit: Visit, case: Case, key: str, typed: Typed) -> _Apply:
    mark, card = case.mark, case.card
    signed: dict[str, Any] = {"by": visit.viewer.name, "reason": reason_in(typed)}
    if key in VERDICTS.values():
        verdict: dict[str, Any] = {key: _result_in(typed) if key == Verdict.APPLIED else True}
        resolve = partial(PinnedOperator.resolve, operation_id=mark.operation or "", attempt=mark.attempt or None)
        return partial(resolve, **verdict, **signed)
    if key == UNDO:
        return partial(PinnedOperator.undo_at, id=mark.task, seq=mark.seq, undos=mark.undos, **signed)
    terms = Terms(by=signed["by"], reason=signed["reason"])
    if key == Decision.DENY:
        terms["message"] = typed.get("message", "").strip() or None
    elif key == Decision.CANCEL and typed.get(UNDO):
        if not case.may_undo_too:
            raise HTTPException(403, "You may not undo this task. Ask whoever runs this site who may.")
        if typed.get("effects") != effects_of(visit, case).digest:
            raise InputError("Its side effects have changed since you were asked. Read them again.")
        terms["undo"] = True
    elif (
        key == Decision.APPROVE and card and card.call and has_edits(fields_of(card.call.values, card.arguments), typed)
    ):
        if not case.fields:
            raise HTTPException(403, "You may not change this call's arguments. Approve it as it is, or deny it.")
        terms["arguments"] = edited(card.call.values, case.fields, typed)
    seq = None if mark.at == MOVING else mark.seq
    return partial(PinnedOperator.decide_at, id=mark.task, seq=seq, action=Decision(key), **terms)


def _result_in(typed: Typed) -> Any:
    try:
        return loads(typed.get("result", "").strip() or "{}")
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise InputError(
            f'The result is not JSON: {cause}. Write one such as {{"id": "re_1"}}, or just {{}}.'
        ) from None


def _shown_case(visit: Visit) -> Case | None:
    """The case that the address names, if it still is as it was shown."""
    id, operation_id = visit.required("task"), visit.name("operation")
    if visit.choice("of", ["task"]):
        case: Case | None = task_case(visit, id)
    else:
        case = need_case(visit, NeedKey(id, operation_id if visit.row(id).status in FINISHED else None))
    if case is None:
        return None
    if (at := visit.name("at")) is None:  # a notice's link, which shows a form and is never one
        return case if visit.number("seq") == case.mark.seq else None
    if at == MOVING:
        return None if case.card or case.task.status in FINISHED else case
    shown = Mark(id, visit.number("seq"), at, operation_id, visit.number("attempt", 0), visit.number("undos", 0))
    return case if shown == case.mark else None


def _decided(visit: Visit) -> list[Decided]:
    log, seq = visit.log(visit.required("task"))[0], visit.number("seq")
    if visit.name("at") is None:
        blocks = (step for step in log.step_rows if step.seq == seq and step.code in _TAKE_VERDICTS)
        found = decided_since(visit.connection, log, seq, next((step.operation_id for step in blocks), None), None)
    else:
        # The address is anyone's to write, and must not bring up another task's operation.
        named = visit.name("operation")
        operation_id = named if any(step.operation_id == named for step in log.step_rows) else None
        found = decided_since(visit.connection, log, seq, operation_id, visit.number("event", 0))
    return [each for each in found if not each.task_id or visit.seen([each.task_id])]


def _refused(visit: Visit, typed: Typed, fault: str, status: int = 409) -> Response:
    """The form again, with what was typed and why it was not taken. If someone else was first, who that was."""
    if (case := _shown_case(visit)) is None or _decided(visit):
        return _outcome(visit, 409)
    choice = case.choices.get(typed.get("choice", ""))
    return _form(visit, case, choice if choice and choice.warning else None, typed, fault, status)


def _form(
    visit: Visit, case: Case, asked: Choice | None, typed: Typed, fault: str | None = None, status: int = 200
) -> Response:
    effects = effects_of(visit, case) if asked and asked.key in (Decision.CANCEL, UNDO) else None
    return visit.render("decide", status, case=case, asked=asked, effects=effects, typed=typed, fault=fault)


def _outcome(visit: Visit, status: int) -> Response:
    row, decided = visit.row(visit.required("task")), _decided(visit)
    undos = undos_of(visit.connection, row.id) if any(each.action == UNDO for each in decided) else []
    undo = next(iter(visit.seen(each.id for each in undos[-1:]).values()), None)
    return visit.render("decided", status, decided=decided, is_refused=status != 200, row=row, undo=undo, batch=None)
