"""`workflow ui`."""

import json
import os
import shlex
from contextlib import suppress
from importlib.util import find_spec

import click

from workflow.cli import options
from workflow.cli.lifetime import monitored
from workflow.cli.terminal import note, say, say_json
from workflow.common.errors import InputError

DEFAULT_PORT = 8765
_EXTRA = ("jinja2", "starlette", "uvicorn")


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    metavar="N",
    help=f"On 127.0.0.1. With 0, any free port. [default: {DEFAULT_PORT}]",
)
@options.metrics
@options.everywhere
def ui(port: int, metrics_host: str | None, metrics_port: int | None, db: str | None, as_json: bool) -> None:
    """Serve a read-only page of the log on this machine.

    It shows what needs a person, with the commands to copy. Sensitive values are masked.
    """
    if not has_extra():
        raise InputError(f"The page needs the ui extra. Install it with pip or uv pip: pip install {_requirement()}")
    from workflow.engine.operator import Operator
    from workflow.ui.pages import application
    from workflow.ui.server import account_token, behind_token, listen, serve

    with Operator(db) as operator, listen(port) as listener, suppress(KeyboardInterrupt):
        store = operator.open()
        token = account_token()
        app = behind_token(application(store, _app_for_commands()), token)
        url = "http://{}:{}/?token={}".format(*listener.getsockname(), token)
        note(f"Showing {store.database}. Press Ctrl-C to stop.")
        with monitored(store, metrics_host, metrics_port):
            if as_json:
                say_json({"url": url})
            else:
                say(url)
            serve(app, listener)


def _app_for_commands() -> str | None:
    """The app to name in the page's commands. A path is made absolute, since they are pasted into another terminal."""
    app = os.environ.get("WORKFLOW_APP")
    return os.path.abspath(app) if app and os.path.exists(app) else app


def has_extra() -> bool:
    """Whether the packages of the `ui` extra are installed."""
    return all(map(find_spec, _EXTRA))


def _requirement() -> str:
    """What to give pip for the extra. It names where this copy came from: an index could hold a stranger's package."""
    from importlib.metadata import distribution
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    origin = json.loads(distribution("responses-workflow").read_text("direct_url.json") or "{}")
    place = urlsplit(origin.get("url", ""))
    path = url2pathname(place.path) if place.scheme == "file" else "PATH_TO_THE_PROJECT"
    return f"{'-e ' if origin.get('dir_info', {}).get('editable') else ''}{shlex.quote(f'{path}[ui]')}"
