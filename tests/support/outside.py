"""What surrounds an engine: an operator's shell, a worker in another process, and a request that lands late."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from click.testing import CliRunner

from tests.support.payments import drop
from tests.support.rig import model
from tests.support.waiting import eventually
from workflow import Applied, NotApplied
from workflow.cli.main import main

_STUCK_APP = """
from pathlib import Path
from threading import Event

from tests.support.payments import Payments
from workflow import Agent

def hang(service):
    Path({entered!r}).touch()
    Event().wait()

agent = Agent("clerk", tools=[Payments(hang).tool(reconciler=True, **{options!r})])
"""


def shell(rig, command):
    """Run a command as it is typed, away from a terminal."""
    words = shlex.split(command)[1:]
    return CliRunner().invoke(main, words if "--db" in words else [*words, "--db", rig.url], catch_exceptions=False)


def on_the_real_clock(rig, *tools, **options):
    return rig.open(rig.agent(*tools), **{"clock": None, "lease": 30} | options)


@contextmanager
def stuck_worker(rig, folder, **options):
    """A worker process, once it is inside a refund that never returns. `options` are the tool's."""
    app, entered = folder / "stuck_app.py", folder / "entered"
    app.write_text(_STUCK_APP.format(entered=str(entered), options=options))
    environment = os.environ | model().env | {"TMPDIR": str(folder), "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "workflow", "worker", "--app", str(app), "--db", rig.url]
    with subprocess.Popen(command, env=environment, cwd=folder) as process:
        try:
            eventually(lambda: entered.exists() or process.poll() is not None)
            assert entered.exists(), "the worker ended before it entered the tool"
            yield process
        finally:
            process.kill()


class LateRequest:
    """A refund that takes effect `lag` seconds after it is sent, by `now`. Until then no look-up finds it."""

    def __init__(self, now, lag):
        self._now, self._lag, self._lands_at = now, lag, float("inf")

    def send(self):
        self._lands_at = self._now() + self._lag

    def send_and_drop(self, service):
        self.send()
        drop(service)

    def find(self, ctx, order_id, cents):
        return Applied({"found": cents}) if self._now() >= self._lands_at else NotApplied()
