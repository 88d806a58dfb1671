"""Commands for the operator to copy. They name the database that was named to us, and never its password."""

import os
import re
import shlex
from collections.abc import Sequence

import click

from workflow.common.errors import InputError, command_line

_DB, _APP = "workflow.db", "workflow.app"
_IN_A_MESSAGE = re.compile(r"(?:^|(?<=: ))workflow (?:db )?[a-z]+\b(?![^\n]* --db )")


def remember(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    """The callback of `--db` and `--app`."""
    ctx.meta[f"workflow.{param.name}"] = value
    return value


def command(name: str, *options: str, ids: Sequence[str] = ()) -> str:
    return command_line(name, [*options, *db_option()], ids)


def with_app(name: str, *options: str, ids: Sequence[str] = ()) -> str:
    """A command that runs user code."""
    app, in_environment = click.get_current_context().meta.get(_APP), os.environ.get("WORKFLOW_APP")
    named = () if in_environment and app in (None, in_environment) else ("--app", app or "APP")
    return command(name, *named, *options, ids=ids)


def completed(message: str) -> str:
    """Add `--db` to the commands in one of the library's messages."""
    return _IN_A_MESSAGE.sub(lambda found: f"{found[0]} {shlex.join(db_option())}".rstrip(), message)


def db_option() -> tuple[str, ...]:
    meta = click.get_current_context().meta
    if meta.get(_DB) is None:
        return ()
    if (option := meta.get(f"{_DB}.option")) is None:
        option = meta[f"{_DB}.option"] = _without_password(meta[_DB])
    return tuple(option)


def _without_password(given: str) -> tuple[str, ...]:
    from workflow.database import urls

    try:
        return "--db", urls.for_commands(urls.parse(given))
    except InputError:
        return ()
