"""Deciding on many tasks with one command: which of them are meant, and what one refusal does to the rest."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from workflow.cli import hints, options
from workflow.cli.terminal import BAD_INPUT, FAILED, UNFINISHED, counted, note, one_line
from workflow.common.codes import Status
from workflow.common.errors import DatabaseError, DecisionRefused, InputError

if TYPE_CHECKING:
    from workflow.engine.operator import Operator
    from workflow.loop.task import Task
    from workflow.store.query import Filters

T = TypeVar("T")

dry_run = click.option("--dry-run", is_flag=True, help="Check and list, and change nothing.")
ids_or_filters = options.together(
    click.argument("ids", nargs=-1, metavar="[ID]..."), options.agent_filter, options.filters, dry_run
)


def selection(verb: str, ids: Sequence[str], chosen: dict[str, Any], statuses: list[Status]) -> "Filters":
    filters = options.given(chosen)
    if ids and filters:
        raise InputError("Give task ids or filters, not both.")
    if not (ids or filters):
        raise InputError(f"Say which tasks to {verb}: ids, or filters such as --status {statuses[0]}. Try --dry-run.")
    return {"status": statuses, **filters}


def targets(operator: "Operator", ids: Sequence[str], filters: "Filters", check: Callable[["Task"], None]) -> list[str]:
    """One named task that does not qualify refuses the whole command. A filter passes over such tasks."""
    if ids:
        for id in ids:
            check(operator.get(id))
        return list(dict.fromkeys(ids))
    chosen, passed_over, example = [], 0, None
    for task in operator.each(**filters):
        try:
            check(task)
            chosen.append(task.id)
        except DecisionRefused as refusal:
            passed_over, example = passed_over + 1, refusal
    if example:
        note(hints.render(f"Passed over {counted(passed_over, 'task')}. For example:", *example.parts))
    return chosen


def confirm(question: str, other_way: str) -> None:
    """Asks a person about what has just been listed. A script must say --yes."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"Nothing was changed: nobody has said yes to the above. Add --yes, or {other_way}")
    if not click.confirm(question, err=True):
        raise InputError("Nothing was changed.")


def decide_each(items: Iterable[T], apply: Callable[[T], None]) -> tuple[int, int]:
    """How many were done, and the exit code. One that someone else decided meanwhile does not stop the rest."""
    done = refused = 0
    for item in items:
        try:
            apply(item)
            done += 1
        except DecisionRefused as refusal:
            refused += 1
            note(one_line(hints.render("Error:", *refusal.parts)))
        except DatabaseError as error:
            if not done:
                raise
            note(hints.render("Error:", *error.parts))
            return done, UNFINISHED
    return done, 0 if not refused else FAILED if done else BAD_INPUT


def say_how_to_go_on(ids: Sequence[str] = ()) -> None:
    note(f"A worker carries on from here. With none running: {hints.command('resume', ids=ids)}")
