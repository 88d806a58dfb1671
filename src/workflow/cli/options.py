"""Options that several commands share."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class Age(click.ParamType[float]):
    """Gives seconds."""

    name = "age"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", str(value).strip().lower())
        if match is None:
            self.fail(
                f"{value!r} is not an age. Give a number and a unit, such as 90s, 15m, 2h, 30d or 4w.", param, ctx
            )
        return float(match[1]) * _SECONDS[match[2]]


def together(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


everywhere = together(
    click.option("--db", metavar="URL", help="The log. [env: WORKFLOW_DATABASE_URL; default: sqlite:///workflow.db]"),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line."),
)


def app(*, required: bool = True) -> Callable[[Command], Command]:
    text = "The file or module whose top-level agents are loaded. [env: WORKFLOW_APP]"
    return together(
        click.option("--app", metavar="FILE_OR_MODULE", envvar="WORKFLOW_APP", required=required, help=text),
        click.option("--agent", metavar="NAME", help="Which agent, where there are several."),
    )


lease = click.option(
    "--lease",
    type=click.FloatRange(0, min_open=True),
    default=30.0,
    metavar="SECONDS",
    help="How long a silent worker on another host keeps its tasks. [default: 30]",
)

_positive = click.IntRange(1)
pace = together(
    click.option("--concurrency", type=_positive, default=16, metavar="N", help="Tasks at once. [default: 16]"),
    click.option("--requests-per-minute", "--rpm", type=_positive, metavar="N", help="A limit for this process."),
    click.option("--tokens-per-minute", "--tpm", type=_positive, metavar="N", help="A limit for this process."),
    click.option("--token-budget", type=_positive, metavar="N", help="Stop the run once it has used this many tokens."),
)

signed = together(
    click.option("--by", metavar="NAME", help="Who decides. [default: the login name]"),
    click.option("--reason", metavar="TEXT", help="Why, for the log."),
)
