"""`workflow resolve`, `approve`, `deny`, `cancel` and `retry`. The next resume or worker carries the task on."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from workflow.cli import hints, options
from workflow.cli.terminal import BAD_INPUT, FAILED, UNFINISHED, counted, note, one_line, report
from workflow.core.codes import FINISHED, BlockReason, Status, Verdict
from workflow.core.errors import DatabaseError, DecisionRefused, InputError, WorkflowError
from workflow.core.text import dumps, loads

if TYPE_CHECKING:
    from workflow.cli.resolutions import Resolution
    from workflow.core.task import Task
    from workflow.engine.asynchronous import AsyncEngine
    from workflow.engine.operator import Filters, Operator

_ids = click.argument("ids", nargs=-1, metavar="[ID]...")
_dry_run = click.option("--dry-run", is_flag=True, help="Check and list, and change nothing.")
_approval = options.together(
    click.argument("id"),
    click.option("--call", type=options.Name(), metavar="CALL_ID", help="Refuse if another call is the one waiting."),
    options.signed,
    options.everywhere,
)


@click.command()
@click.argument("operation_id", required=False)
@click.option("--applied", metavar="JSON", help="It happened. The model gets this as the tool's result.")
@click.option("--not-applied", is_flag=True, help="It did not happen, and may be tried again.")
@click.option("--failed", is_flag=True, help="It did not happen. The model is told that it failed.")
@click.option(
    "--from",
    "file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="JSON Lines, or a .csv, with operation_id, outcome (applied, not_applied or failed), result and reason.",
)
@_dry_run
@options.signed
@options.everywhere
def resolve(
    operation_id: str | None,
    applied: str | None,
    not_applied: bool,
    failed: bool,
    file: Path | None,
    dry_run: bool,
    by: str | None,
    reason: str | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Say whether a side effect with an unknown outcome happened.

    Look in the other system first: a wrong --not-applied repeats the effect.
    """
    from workflow.cli.resolutions import Resolution, check_one, read_resolutions
    from workflow.cli.tasks import as_object, unknown_of
    from workflow.engine.operator import Operator

    flags = {Verdict.APPLIED: applied is not None, Verdict.NOT_APPLIED: not_applied, Verdict.FAILED: failed}
    verdicts = [verdict for verdict, is_given in flags.items() if is_given]
    if (operation_id is not None or verdicts) if file else (operation_id is None or len(verdicts) != 1):
        raise InputError("Give an operation's id and one of --applied JSON, --not-applied, --failed; or --from FILE.")
    to_go_on = False

    def apply(each: "Resolution") -> None:
        nonlocal to_go_on
        if dry_run:
            found = {"operation_id": each.operation_id, "outcome": each.verdict}
            report(dumps(found) if as_json else f"{each.operation_id}  would be resolved as {each.verdict}")
            return
        verdict: dict[str, Any] = {each.verdict.value: each.result if each.verdict is Verdict.APPLIED else True}
        task = operator.resolve(each.operation_id, by=by, reason=each.reason or reason, **verdict)
        to_go_on = to_go_on or task.status not in FINISHED
        if as_json:
            found = {"operation_id": each.operation_id, "outcome": each.verdict}
            report(dumps(as_object(task, unknown_of(operator, task)) | found))
        else:
            report(f"{each.operation_id}  resolved as {each.verdict}; task {task.id} is {task.status}")

    with Operator(db, masked=True) as operator:
        if file is None:
            one = Resolution(operation_id or "", verdicts[0], _result(applied))
            if dry_run:
                check_one(one, operator)
            apply(one)
            code = 0
        else:
            pending, settled = read_resolutions(file, operator)
            done, code = _each(pending, apply)
            note(f"{counted(done, 'operation')} {'would be ' if dry_run else ''}resolved, {settled:,} already settled.")
    if to_go_on:
        _say_how_to_go_on()
    raise click.exceptions.Exit(code)


@click.command()
@_approval
def approve(id: str, db: str | None, as_json: bool, **decision: Any) -> None:
    """Let the call that a task is blocked on run."""
    _answer_approval(id, db, as_json, decision, approved=True)


@click.command()
@_approval
def deny(id: str, db: str | None, as_json: bool, **decision: Any) -> None:
    """Refuse the call that a task is blocked on.

    The model gets APPROVAL_DENIED and goes on.
    """
    _answer_approval(id, db, as_json, decision, approved=False)


@click.command()
@_ids
@options.agent_filter
@options.filters
@_dry_run
@click.option(
    "--app",
    metavar="FILE_OR_MODULE",
    envvar="WORKFLOW_APP",
    callback=hints.remember,
    help="Loaded only to cancel a background response upstream. [env: WORKFLOW_APP]",
)
@options.signed
@options.everywhere
def cancel(
    ids: tuple[str, ...],
    dry_run: bool,
    app: str | None,
    by: str | None,
    reason: str | None,
    db: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Stop tasks for good, by id or by filter.

    Finished effects stay done. One that is in flight is unknown until it reports back or is resolved.
    """
    from workflow.cli.tasks import is_generating
    from workflow.engine.operator import Operator

    filters = _selection("cancel", ids, chosen, [status for status in Status if status not in FINISHED])
    generating: list[str] = []

    def check(task: "Task") -> None:
        if task.status in FINISHED:
            raise DecisionRefused(f"Task {task.id} is already {task.status}, so there is nothing to cancel.")

    def apply(id: str) -> None:
        task = operator.get(id) if dry_run else operator.cancel(id, by=by, reason=reason)
        if app and is_generating(task):
            generating.append(id)
        else:
            _print(operator, task, as_json)

    with Operator(db, masked=True) as operator:
        done, code = _each(_targets(operator, ids, filters, check), apply)
        if app and generating:
            _cancel_upstream(app, db, generating)
            for id in generating:
                _print(operator, task := operator.get(id), as_json)
                code = code or (UNFINISHED if is_generating(task) else 0)
    note(f"{counted(done, 'task')} {'would be ' if dry_run else ''}cancelled.")
    raise click.exceptions.Exit(code)


@click.command()
@_ids
@options.agent_filter
@options.filters
@_dry_run
@options.signed
@options.everywhere
def retry(
    ids: tuple[str, ...],
    dry_run: bool,
    by: str | None,
    reason: str | None,
    db: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Queue failed tasks at their last good step, by id or by filter.

    Every result is kept. Filters choose failed tasks, unless --status or --code names blocked ones.
    """
    from workflow.engine.operator import Operator
    from workflow.store.decisions import _check_retry
    from workflow.store.tasks import read_rows

    names_a_block = chosen["code"] in list(BlockReason)
    filters = _selection("retry", ids, chosen, [Status.BLOCKED if names_a_block else Status.FAILED])

    def check(task: "Task") -> None:
        _check_retry(operator.open().read(lambda connection: read_rows(connection, [task.id]))[task.id])

    def apply(id: str) -> None:
        _print(operator, operator.get(id) if dry_run else operator.retry(id, by=by, reason=reason), as_json)

    with Operator(db, masked=True) as operator:
        done, code = _each(_targets(operator, ids, filters, check), apply)
    note(f"{counted(done, 'task')} {'would be ' if dry_run else ''}queued again.")
    if done and not dry_run:
        _say_how_to_go_on(ids)
    raise click.exceptions.Exit(code)


def _result(applied: str | None) -> Any:
    try:
        return None if applied is None else loads(applied)
    except ValueError as error:
        raise InputError(f"""--applied is not JSON: {error}. Give a result such as '{{"id": "re_1"}}'.""") from None


def _answer_approval(id: str, db: str | None, as_json: bool, decision: dict[str, Any], *, approved: bool) -> None:
    from workflow.cli.tasks import as_object, call_text
    from workflow.engine.operator import Operator

    with Operator(db, masked=True) as operator:
        # Named even if the operator did not name it, so that the call printed is the call decided.
        hold = operator.get(id).blocked
        call_id = decision.pop("call") or (hold.call_id if hold else None)
        task = (operator.approve if approved else operator.deny)(id, call=call_id, **decision)
    call = task.state.calls.get(call_id or "")
    shown = call_text(call.tool, call.step.value()) if call else ""
    report(dumps(as_object(task)) if as_json else f"{id}  {'approved' if approved else 'denied'}  {shown}")
    _say_how_to_go_on([id])


def _selection(verb: str, ids: Sequence[str], chosen: dict[str, Any], statuses: list[Status]) -> "Filters":
    filters = options.given(chosen)
    if ids and filters:
        raise InputError("Give task ids or filters, not both.")
    if not (ids or filters):
        raise InputError(f"Say which tasks to {verb}: ids, or filters such as --status {statuses[0]}. Try --dry-run.")
    return {"status": statuses, **filters}


def _targets(
    operator: "Operator", ids: Sequence[str], filters: "Filters", check: Callable[["Task"], None]
) -> list[str]:
    """One named task that does not qualify refuses the whole command. A filter passes over such tasks."""
    if ids:
        for id in ids:
            check(operator.get(id))
        return list(dict.fromkeys(ids))
    targets, passed_over, example = [], 0, None
    for task in operator.each(**filters):
        try:
            check(task)
            targets.append(task.id)
        except DecisionRefused as refusal:
            passed_over, example = passed_over + 1, refusal
    if example:
        note(hints.completed(f"Passed over {counted(passed_over, 'task')}. For example: {example}"))
    return targets


def _each(items: Iterable[Any], apply: Callable[[Any], None]) -> tuple[int, int]:
    """How many were done, and the exit code. One that someone else decided meanwhile does not stop the rest."""
    done = refused = 0
    for item in items:
        try:
            apply(item)
            done += 1
        except DecisionRefused as refusal:
            refused += 1
            note(one_line(hints.completed(f"Error: {refusal}")))
        except DatabaseError as error:
            if not done:
                raise
            note(f"Error: {error}")
            return done, UNFINISHED
    return done, 0 if not refused else FAILED if done else BAD_INPUT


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
        note(hints.completed(f"Error: {error}"))


def _say_how_to_go_on(ids: Sequence[str] = ()) -> None:
    note(f"A worker carries on from here. With none running: {hints.with_app('resume', ids=ids)}")
