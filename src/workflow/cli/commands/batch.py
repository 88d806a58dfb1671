"""`workflow batch`: one task for each row of a file."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import click

from workflow.cli import hints, options
from workflow.cli.lifetime import load_agents, with_engine
from workflow.cli.terminal import counted, exit_code, note, one_line, report, say, say_json
from workflow.core.codes import Status
from workflow.core.text import dumps

if TYPE_CHECKING:
    from workflow.batch.job import Job
    from workflow.batch.summary import BatchSummary, Group
    from workflow.engine.asynchronous import AsyncEngine
    from workflow.engine.operator import Operator

_MAX_INPUT_CHARS_SHOWN = 200
# A tool can end tasks with any number of codes of its own.
_MAX_GROUPS_SHOWN = 10


@click.command()
@click.argument("file")
@click.option("--output", "-o", metavar="FILE", help="Write one record for each row, to a .jsonl or .csv file.")
@click.option("--template", metavar="TEXT", help='Make the input from columns, as in "Refund {order_id}".')
@click.option("--id-column", metavar="NAME", help="The column that holds each row's id. [default: id, if there is one]")
@click.option("--prefix", default="", metavar="TEXT", help="Goes before each task id. A new prefix is a new job.")
@click.option(
    "--continue", "continue_", is_flag=True, help="Skip the rows of a file without ids that earlier ones had."
)
@click.option("--submit-only", is_flag=True, help="Store the tasks for workers to run.")
@click.option("--dry-run", is_flag=True, help="Check the file, and show the counts and the first inputs.")
@options.pace
@options.app()
@options.lease
@options.everywhere
def batch(
    file: str,
    output: str | None,
    template: str | None,
    id_column: str | None,
    prefix: str,
    continue_: bool,
    submit_only: bool,
    dry_run: bool,
    concurrency: int,
    requests_per_minute: int | None,
    tokens_per_minute: int | None,
    token_budget: int | None,
    app: str,
    agent: str | None,
    lease: float,
    db: str | None,
    as_json: bool,
) -> None:
    """Run one task for each row of a file.

    FILE is JSON Lines, CSV, TSV or xlsx. If anything goes wrong, run the same command again: no row runs twice.
    """
    from workflow.batch.job import Job
    from workflow.cli.progress import showing_progress
    from workflow.definition.app import pick_agent

    async def work(engine: "AsyncEngine") -> "BatchSummary":
        with showing_progress() as show:
            summary = await engine.run_job(
                job,
                continue_=continue_,
                concurrency=concurrency,
                token_budget=token_budget,
                submit_only=submit_only,
                on_progress=show,
            )
        if as_json:
            _print_tasks(job, engine.operator)
        for line in (*_report(summary, output), *_next_steps(summary, submit_only=submit_only)):
            (note if as_json else report)(one_line(line))
        return summary

    chosen = pick_agent(load_agents(app), agent)
    # The file comes first, so that bad input does not even create a database.
    with Job(chosen, file, output=output, template=template, id_column=id_column, prefix=prefix) as job:
        if dry_run:
            _dry_run(job, db, continue_=continue_, as_json=as_json)
            return
        summary = with_engine(
            [chosen],
            db,
            work,
            lease=lease,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
        )
    raise click.exceptions.Exit(0 if submit_only else exit_code(+summary.counts))


def _print_tasks(job: "Job", operator: "Operator") -> None:
    from workflow.cli.tasks import as_object, unknown_of

    for task in job.results(operator.open()):
        report(dumps(as_object(task, unknown_of(operator, task))))


def _dry_run(job: "Job", db: str | None, *, continue_: bool, as_json: bool) -> None:
    from workflow.database.store import Store
    from workflow.engine.batching import preview

    with closing(Store(db)) as store:
        summary = preview(store, job, continue_=continue_)
        if not store.is_open:
            note(f"There is no log in {store.database} yet, so every row counts as new.")
    if as_json:
        counts = {"rows": summary.rows, "new": summary.new, "already_done": summary.already_done}
        say_json(counts | {"first_inputs": [{"id": id, "input": input} for id, input in summary.first_inputs.items()]})
        return
    begun = summary.rows - summary.new - summary.already_done
    standing = f"{summary.new:,} new, {summary.already_done:,} already done, {begun:,} to carry on"
    say(f"{counted(summary.rows, 'row')}: {standing}.")
    for id, input in summary.first_inputs.items():
        say(f"  {id}  {one_line(dumps(input), _MAX_INPUT_CHARS_SHOWN)}")
    say("This was a dry run: nothing was changed.")


def _report(summary: "BatchSummary", output: str | None) -> Iterator[str]:
    counts = ", ".join(f"{summary.counts[status]:,} {status}" for status in Status if summary.counts[status])
    yield f"{counted(summary.rows, 'row')}: {counts}."
    yield f"This run found {summary.already_done:,} already done, and used {summary.tokens:,} tokens."
    if summary.completed_with_tool_errors:
        yield f"Completed with tool errors: {summary.completed_with_tool_errors:,}"
    yield from _groups("Failed", summary.failures)
    yield from _groups("Blocked", summary.blocks)
    if summary.stop and summary.unfinished:
        stop = summary.stop
        yield f"Stopped early ({stop.code}): {hints.completed(stop.message)}" if stop.code else stop.message
    if output:
        yield f"Results: {output}"


def _groups(title: str, groups: dict[str, "Group"]) -> Iterator[str]:
    if groups:
        yield f"{title}:"
    for code, group in sorted(groups.items(), key=lambda item: -item[1].count)[:_MAX_GROUPS_SHOWN]:
        yield f"  {group.count:>7,}  {code} (first: {group.first_id})"
    if len(groups) > _MAX_GROUPS_SHOWN:
        yield f"  and {len(groups) - _MAX_GROUPS_SHOWN:,} more codes"


def _next_steps(summary: "BatchSummary", *, submit_only: bool) -> Iterator[str]:
    if summary.failures:
        yield f"A failed row runs again only after `workflow retry`. See: {hints.command('list', '--status', 'failed')}"
    if summary.blocks:
        yield f"A blocked row waits for a decision. See: {hints.command('list', '--status', 'blocked')}"
    if summary.completed_with_tool_errors:
        yield f"Some tools reported errors. See: {hints.command('audit', ids=['tool-errors'])}"
    if summary.unfinished and submit_only:
        yield f"Next: {hints.with_app('worker')}"
    elif summary.unfinished or summary.failures:
        yield "Next: run the same command again to carry on. No finished row is repeated."
