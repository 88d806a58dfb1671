"""`workflow approve`, `deny`, `cancel` and `retry`. The next resume or worker carries the task on."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from workflow.cli import bulk, hints, options
from workflow.cli.terminal import UNFINISHED, counted, note, one_line, report
from workflow.common.codes import FINISHED, BlockReason, Decision, Status
from workflow.common.errors import DecisionRefused, InputError, WorkflowError
from workflow.common.text import dumps

if TYPE_CHECKING:
    from workflow.engine.asynchronous import AsyncEngine
    from workflow.engine.operator import Operator
    from workflow.loop.task import Task

_approval = options.together(
    click.option("--call", type=options.Name(), metavar="CALL_ID", help="Refuse if another call is the one waiting."),
    click.option("--yes", is_flag=True, help="Decide on whatever calls are waiting by then, without being asked."),
    bulk.ids_or_filters,
    options.signed,
    options.everywhere,
)


@click.command()
@click.option("--arguments", metavar="JSON", help="An object of the arguments to change. The model is told.")
@_approval
def approve(arguments: str | None, **given: Any) -> None:
    """Let the calls that tasks wait on run, by id or by filter.

    Each approval is for one call's exact arguments, which are printed. See them first with --dry-run.
    Calls that the command does not name are listed, and need a yes.
    """
    edit = options.json_value("--arguments", arguments, '{"cents": 500}')
    if arguments is not None and not (isinstance(edit, dict) and len(given["ids"]) == 1):
        raise InputError("--arguments is a JSON object, for the call of one task. Give that task's id, and no other.")
    _answer_approvals(Decision.APPROVE, "approved", {"arguments": edit}, **given)


@click.command()
@click.option("--message", metavar="TEXT", help="For the model, which never sees --reason.")
@_approval
def deny(message: str | None, **given: Any) -> None:
    """Refuse the calls that tasks wait on, by id or by filter.

    The model gets APPROVAL_DENIED and goes on. Calls that the command does not name are listed, and need a yes.
    """
    _answer_approvals(Decision.DENY, "denied", {"message": message}, **given)


@click.command()
@bulk.ids_or_filters
@click.option(
    "--app",
    metavar="FILE_OR_MODULE",
    envvar="WORKFLOW_APP",
    callback=hints.remember,
    help="Loaded only to cancel a background response upstream. [env: WORKFLOW_APP]",
)
@click.option("--undo", is_flag=True, help="Also queue a task that undoes what each did.")
@options.signed
@options.everywhere
def cancel(
    ids: tuple[str, ...],
    undo: bool,
    dry_run: bool,
    app: str | None,
    by: str | None,
    reason: str | None,
    db: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Stop tasks for good, by id or by filter.

    Their children are cancelled too. Finished effects stay done, unless --undo is given.
    One that is in flight is unknown until it reports back or is resolved.
    """
    from workflow.cli.tasks import is_generating
    from workflow.engine.operator import Operator
    from workflow.loop.decisions import judge

    filters = bulk.selection("cancel", ids, chosen, [status for status in Status if status not in FINISHED])
    generating: list[str] = []

    def check(task: "Task") -> None:
        judge(task.state, task.status, Decision.CANCEL)

    def apply(id: str) -> None:
        task = operator.get(id) if dry_run else operator.cancel(id, undo=undo, by=by, reason=reason)
        if app and is_generating(task):
            generating.append(id)
        else:
            _print(operator, task, as_json)

    with Operator(db, masked=True) as operator:
        done, code = bulk.decide_each(bulk.targets(operator, ids, filters, check), apply)
        if app and generating:
            _cancel_upstream(app, db, generating)
            for id in generating:
                _print(operator, task := operator.get(id), as_json)
                code = code or (UNFINISHED if is_generating(task) else 0)
    note(f"{counted(done, 'task')} {'would be ' if dry_run else ''}cancelled.")
    if undo and done and not dry_run:
        bulk.say_how_to_go_on(ids)
    raise click.exceptions.Exit(code)


@click.command()
@bulk.ids_or_filters
@click.option(
    "--without",
    type=options.Name(),
    metavar="CALL_ID",
    multiple=True,
    help="Withhold this call's result. The model is told only whether it succeeded.",
)
@options.signed
@options.everywhere
def retry(
    ids: tuple[str, ...],
    without: tuple[str, ...],
    dry_run: bool,
    by: str | None,
    reason: str | None,
    db: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Queue failed tasks at their last good step, by id or by filter.

    Every result is kept. The task's limits and an open call's max_attempts are renewed.
    Filters choose failed tasks, unless --status or --code names blocked ones.
    """
    from workflow.engine.operator import Operator
    from workflow.loop.decisions import judge

    if without and len(ids) != 1:
        raise InputError("--without names a call of one task. Give that task's id, and no other.")
    names_a_block = chosen["code"] in list(BlockReason)
    filters = bulk.selection("retry", ids, chosen, [Status.BLOCKED if names_a_block else Status.FAILED])

    def check(task: "Task") -> None:
        judge(task.state, task.status, Decision.RETRY, without=without)

    def apply(id: str) -> None:
        _print(operator, operator.retry(id, without=without, by=by, reason=reason, dry_run=dry_run), as_json)

    with Operator(db, masked=True) as operator:
        done, code = bulk.decide_each(bulk.targets(operator, ids, filters, check), apply)
    note(f"{counted(done, 'task')} {'would be ' if dry_run else ''}queued again.")
    if done and not dry_run:
        bulk.say_how_to_go_on(ids)
    raise click.exceptions.Exit(code)


def _answer_approvals(
    verb: Decision,
    past: str,
    amendment: dict[str, Any],
    *,
    ids: tuple[str, ...],
    call: str | None,
    yes: bool,
    dry_run: bool,
    by: str | None,
    reason: str | None,
    db: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    from workflow.cli.tasks import as_object, call_text
    from workflow.engine.operator import Operator
    from workflow.loop.decisions import judge
    from workflow.loop.state import Consent

    if call and len(ids) != 1:
        raise InputError("--call names a call of one task. Give that task's id, and no other.")
    filters = bulk.selection(verb, ids, chosen, [Status.BLOCKED])
    # Noted when a task is chosen, so that a call that it asks for later is not decided unseen.
    calls: dict[str, tuple[str, str]] = {}
    unnamed = False  # whether some call could be another than the one that the person has in mind
    outcome = f"would be {past}" if dry_run else past

    def check(task: "Task") -> None:
        nonlocal unnamed
        decided = judge(task.state, task.status, verb, call)
        if decided.lookalike and not ids and chosen["code"] != BlockReason.LOOKALIKE:
            raise DecisionRefused(f"Task {task.id} is a lookalike. Decide on it by its id, or with --code lookalike.")
        lacks_tool = task.blocked and task.blocked.reason == BlockReason.TOOL_CHANGED
        if lacks_tool and not ids and chosen["code"] != BlockReason.TOOL_CHANGED:
            raise DecisionRefused(f"Task {task.id} lacks a tool. Deny it by its id, or with --code tool_changed.")
        waiting = task.state.calls[decided.call_id or ""]
        why = f"  {task.blocked.message}" if decided.lookalike and task.blocked else ""
        calls[task.id] = waiting.call_id, call_text(waiting.tool, waiting.values) + why
        decided_before = any(
            each.separate or each.consent is not Consent.NOT_ASKED for each in task.state.calls.values()
        )
        unnamed = unnamed or not ids or (decided_before and not call)

    def exact_command(id: str) -> str:
        return hints.command(verb, "--call", calls[id][0], ids=[id])

    def apply(id: str) -> None:
        decide: Callable[..., Task] = operator.approve if verb is Decision.APPROVE else operator.deny
        task = decide(id, call=calls[id][0], by=by, reason=reason, dry_run=dry_run, **amendment)
        edited = f", changing {', '.join(names)}" if (names := amendment.get("arguments")) else ""
        report(dumps(as_object(task)) if as_json else one_line(f"{id}  {outcome}  {calls[id][1]}{edited}"))
        if dry_run and not as_json:
            report(one_line(f"    to {verb} just this: {exact_command(id)}"))

    with Operator(db, masked=True) as operator:
        chosen_ids = bulk.targets(operator, ids, filters, check)
        if unnamed and not (yes or dry_run):
            for id in chosen_ids:
                note(one_line(f"{id}  {calls[id][1]}"))
            bulk.confirm(
                f"{verb.capitalize()} {counted(len(chosen_ids), 'call')}?",
                f"name each call: {exact_command(chosen_ids[0])}",
            )
        done, code = bulk.decide_each(chosen_ids, apply)
    if len(ids) != 1:
        note(f"{counted(done, 'call')} {outcome}.")
    if done and not dry_run:
        bulk.say_how_to_go_on(ids)
    raise click.exceptions.Exit(code)


def _print(operator: "Operator", task: "Task", as_json: bool) -> None:
    from workflow.cli.tasks import as_object, outcome, unknown_of

    unknown = unknown_of(operator, task)
    report(dumps(as_object(task, unknown)) if as_json else outcome(task, unknown))


def _cancel_upstream(app: str, db: str | None, ids: list[str]) -> None:
    """Comes after the decision, so that an app that is broken cannot keep a task from being cancelled."""
    from workflow.cli.lifetime import load_agents, with_engine

    async def work(engine: "AsyncEngine") -> None:
        await engine.resume(ids)

    try:
        with_engine(load_agents(app), db, work, set_up=False)
    except WorkflowError as error:
        note(hints.render("Error:", *error.parts))
