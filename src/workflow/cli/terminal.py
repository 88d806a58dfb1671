"""Results go to stdout and messages to stderr. Nobody's text reaches either with its control characters live."""

from collections.abc import Iterable

import click

from workflow.core.codes import Status
from workflow.core.text import dumps, printable

FAILED, BAD_INPUT, UNFINISHED = 1, 2, 3


def say(text: str = "") -> None:
    click.echo(printable(text))


def say_json(value: object) -> None:
    say(dumps(value))


def note(text: str = "") -> None:
    click.echo(printable(text), err=True)


def exit_code(statuses: Iterable[Status], *, stopped_early: bool = False) -> int:
    """For commands that run tasks."""
    seen = set(statuses)
    if seen & {Status.FAILED, Status.CANCELLED}:
        return FAILED
    return UNFINISHED if stopped_early or seen - {Status.COMPLETED} else 0
