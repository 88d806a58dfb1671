"""`workflow erase` and `prune`."""

import sys
from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from workflow.cli import hints, options
from workflow.cli.lifetime import warnings_as_notes
from workflow.cli.terminal import FAILED, note, say, say_json

_UNMATCHED = (
    "No task matches, so nothing was erased. Check the spelling of the filters. "
    "They no longer find a task that was pruned, and --where no longer finds one that was erased."
)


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

    Ids, times, codes and counts stay, and an erased operation is still never repeated. The copies of its results
    in other tasks are erased too. Exits 1 if a task that matches the filters had to be kept, or if filters with no age
    match no task.
    """
    from workflow.engine.operator import Operator

    with warnings_as_notes(), Operator(db) as operator:
        erasures = operator.erase(*ids, dry_run=dry_run, by=by, reason=reason, **chosen)
        # It is no slip if nothing is old enough, or if a tenant's tasks are all erased.
        is_unmatched = not erasures and chosen["older_than"] is None and not operator.ids(**chosen)
    for each in erasures:
        say_json(asdict(each)) if as_json else say(_line(each.task_id, each.outcome, each.reason))
    counts = Counter(each.outcome.replace("_", " ").capitalize() for each in erasures)
    note(_UNMATCHED if is_unmatched else _totals(counts) or "No task is left to erase.")
    if (counts["Refused"] or is_unmatched) and not dry_run:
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

    A pruned task's id and operations still never run again. The copies of its results in other tasks are erased.
    Lists those tasks, and the ones that had to be kept. Workers may go on running.
    """
    from workflow.engine.operator import Operator

    with warnings_as_notes(), Operator(db) as operator:
        prunings = operator.prune(older_than=older_than, dry_run=dry_run, by=by, reason=reason, **chosen)
    for each in prunings:
        if as_json:
            say_json(asdict(each))
        elif each.outcome not in ("pruned", "would_prune"):
            say(_line(each.task_id, each.outcome, each.reason))
    counts = Counter(each.outcome.replace("_", " ").capitalize() for each in prunings)
    note(_totals(counts) or "No task matches.")


def _line(task_id: str, outcome: str, reason: str | None) -> str:
    return f"{task_id}: {outcome.replace('_', ' ')}{f'. {hints.render(reason)}' if reason else ''}"


def _totals(counts: Counter[str]) -> str:
    return " ".join(f"{outcome}: {count:,}." for outcome, count in counts.items())
