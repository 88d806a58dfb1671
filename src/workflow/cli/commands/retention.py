"""`workflow erase` and `prune`."""

import sys
from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from workflow.cli import hints, options
from workflow.cli.terminal import FAILED, note, say, say_json


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--tenant", type=options.Name(), metavar="NAME", help="This tenant's tasks.")
@click.option("--batch", type=options.Name(), metavar="NAME", help="This batch's tasks.")
@options.where
@click.option("--older-than", type=options.Age(), help="Tasks submitted longer ago than this, such as 90d.")
@click.option("--dry-run", is_flag=True, help="Say what would be erased, and change nothing.")
@options.signed
@options.everywhere
def erase(
    ids: tuple[str, ...],
    dry_run: bool,
    by: str | None,
    reason: str | None,
    db: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Remove finished tasks' content for good.

    Ids, times, codes and counts stay, and an erased operation is still never repeated. Exits 1 if a task that
    matches the filters had to be kept. With --where, the copies of its results in other tasks are erased too.
    """
    from workflow.engine.operator import Operator

    with Operator(db) as operator:
        erasures = operator.erase(*ids, dry_run=dry_run, by=by, reason=reason, **chosen)
    for each in erasures:
        line = (
            f"{each.task_id}: {each.outcome.replace('_', ' ')}{f'. {hints.render(each.reason)}' if each.reason else ''}"
        )
        say_json(asdict(each)) if as_json else say(line)
    counts = Counter(each.outcome.replace("_", " ").capitalize() for each in erasures)
    note(" ".join(f"{outcome}: {count:,}." for outcome, count in counts.items()) or "No task matches.")
    if counts["Refused"] and not dry_run:
        sys.exit(FAILED)


@click.command()
@click.option("--older-than", type=options.Age(), required=True, help="Tasks that ended longer ago than this.")
@click.option("--tenant", type=options.Name(), metavar="NAME", help="Only this tenant's tasks.")
@click.option("--batch", type=options.Name(), metavar="NAME", help="Only this batch's tasks.")
@options.where
@click.option("--dry-run", is_flag=True, help="Say what would be pruned, and change nothing.")
@options.signed
@options.everywhere
def prune(
    older_than: float, dry_run: bool, by: str | None, reason: str | None, db: str | None, as_json: bool, **chosen: Any
) -> None:
    """Delete old tasks' steps for good, to free space.

    A pruned task's id and operations still never run again. Lists the tasks that had to be kept. Workers may go on
    running.
    """
    from workflow.engine.operator import Operator

    with Operator(db) as operator:
        prunings = operator.prune(older_than=older_than, dry_run=dry_run, by=by, reason=reason, **chosen)
    for each in prunings:
        if as_json:
            say_json(asdict(each))
        elif each.reason:
            say(f"{each.task_id}: kept. {hints.render(each.reason)}")
    counts = Counter(each.outcome.replace("_", " ").capitalize() for each in prunings)
    note(" ".join(f"{outcome}: {count:,}." for outcome, count in counts.items()) or "No task matches.")
