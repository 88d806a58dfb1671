"""Worker processes whose tools kill them."""

import os
import signal
import socket
from pathlib import Path

from tests.support.forking import exit_code
from workflow import Agent, Engine, tool


def agent(folder, **options):
    """Its tools note each entry in `folder`, outside the log."""

    def enter(name):
        with (Path(folder) / name).open("a") as entries:
            entries.write("x")
        return entered(folder, name)

    @tool(effect="read", max_attempts=1)
    def poison(name: str, kills: int) -> None:
        if enter(name) <= kills:
            os.kill(os.getpid(), signal.SIGKILL)

    @tool(effect="read", max_attempts=1, authorize=lambda ctx, **_: True)
    def innocent(name: str) -> None:
        enter(name)

    @tool(key="name")
    def fatal_write(name: str) -> None:
        enter(name)
        os.kill(os.getpid(), signal.SIGKILL)

    poison_row = tool(poison.function, name="poison_row", effect="transactional", key="name")

    return Agent("clerk", tools=[poison, poison_row, innocent, fatal_write], **options)


def entered(folder, name):
    path = Path(folder) / name
    return path.stat().st_size if path.exists() else 0


def _resume(url, folder, environment, host):
    os.environ.update(environment)
    if host:
        socket.gethostname = lambda: host
    with Engine([agent(folder)], url) as engine:
        engine.resume()


def resume_in_a_process(url, folder, environment, host=None):
    """Whether the process survived."""
    # A killed worker's lock folder then goes with the test's own.
    code = exit_code(_resume, url, folder, environment | {"TMPDIR": str(folder)}, host)
    assert code in (0, -signal.SIGKILL), f"the worker hung or failed: {code}"
    return code == 0
