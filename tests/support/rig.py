"""The rig that tests stand on: a log, a scripted model, and the engines and processes that use them.

    with Rig(database) as rig:
        task = rig.engine(refund).run("clerk", turns(call("refund", order_id="42")))

Unless it is given a script, the model makes whichever calls a task's input lists. Effects are counted outside the
log: by `payments.Payments` in this process, and as the lines of a file (`Rig.effects`) in others.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from threading import Event
from unittest.mock import patch

from openai import DefaultAsyncHttpxClient

from tests.support.log import Log
from workflow import Agent, Engine
from workflow.testing import ScriptedServer, SettableClock, say

PATIENCE = 60
# Skipped waits never outlast it, so a worker loses its tasks only when a test means it to.
LEASE = 3600
# Real seconds, for a tool that is meant to time out.
BRIEF = 0.2


class StoppedClock(SettableClock):
    """Moves only by skips, so that whether a deadline has passed does not depend on the machine's load."""

    def __init__(self, moment=None):
        super().__init__(skip_waits=True)
        self._moment = moment or time.time()

    def now(self):
        return self._moment

    def advance(self, seconds):
        self._moment += seconds


class Latch:
    """Holds a tool, as a slow service would, until the test opens it."""

    def __init__(self):
        self.reached, self._opened = Event(), Event()

    def hold(self):
        self.reached.set()
        assert self._opened.wait(PATIENCE * 2), "the latch was never opened"

    def wait(self):
        assert self.reached.wait(PATIENCE), "nothing reached the latch"

    def open(self):
        self._opened.set()


def turns(*replies):
    """A task's input: the model's replies, each an item or a list of items. After them it says "done"."""
    return json.dumps(replies)


def _follow_the_input(turn):
    replies = json.loads(turn.first_message)
    return replies[turn.number] if turn.number < len(replies) else say("done")


_open_rigs = []


def model():
    """The server of the rig that was opened last, for code that has no rig at hand."""
    return _open_rigs[-1].server


def codes(task):
    """What the model was told of each call: "ok", "replayed", an error's code, or None for nothing."""
    envelopes = [call.envelope for call in task.calls]
    return [each and (each["error"]["code"] or ("replayed" if each.get("replayed") else "ok")) for each in envelopes]


def data(task):
    return [call.envelope["data"] for call in task.calls]


class Rig(Log):
    """While it is open, the environment points at its model. Leaving it ends whatever it started."""

    def __init__(self, url, script=_follow_the_input, *, clock=None, folder=None):
        super().__init__(url)
        self.server, self.clock = ScriptedServer(script), clock or StoppedClock()
        self.folder = folder and Path(folder)
        self._started, self._latches = ExitStack(), []

    def __enter__(self):
        self._started.enter_context(self.server)
        self._started.enter_context(patch.dict(os.environ, self.env))
        self._threads = self._started.enter_context(ThreadPoolExecutor(16))
        _open_rigs.append(self)
        self._started.callback(_open_rigs.remove, self)
        return self

    def __exit__(self, *_):
        for latch in self._latches:
            latch.open()
        self._started.close()

    @property
    def env(self):
        return self.server.env

    def client(self, **options):
        # The SDK's own transport would try to close itself on whichever loop collects it.
        return self.server.client(http_client=DefaultAsyncHttpxClient(), **options)

    @cached_property
    def _client(self):
        return self.client()

    def agent(self, *tools, name="clerk", **options):
        return Agent(name, tools=tools, **{"client": self._client} | options)

    def open(self, *agents, **options):
        return self._started.enter_context(Engine(agents, self.url, **{"clock": self.clock, "lease": LEASE} | options))

    def engine(self, *tools, **options):
        return self.open(self.agent(*tools), **options)

    def later(self):
        """A clock by which the leases of the engines on `clock` have run out: they are frozen or dead."""
        return StoppedClock(self.clock.now() + 2 * LEASE)

    def successor(self, *tools):
        return self.engine(*tools, clock=self.later())

    def run(self, tools, *replies, **options):
        return self.engine(*tools).run("clerk", turns(*replies), **options)

    def latch(self):
        self._latches.append(Latch())
        return self._latches[-1]

    def meanwhile(self, function, *args, **kwargs):
        return self._threads.submit(function, *args, **kwargs)

    def run_until(self, latch, engine, *replies, **options):
        """Start the task "held", and return its future once the latch holds it."""
        running = self.meanwhile(engine.run, "clerk", turns(*replies), id="held", **options)
        latch.wait()
        return running

    def spawn(self, *words, program=("-m", "workflow"), env=None, **options):
        """Start the command, or another Python `program`, in a real process."""
        command = [sys.executable, *program, *map(str, words)]
        process = subprocess.Popen(command, env=os.environ | (env or {}), cwd=self.folder, text=True, **options)
        self._started.enter_context(process)
        self._started.callback(process.kill)
        return process

    @property
    def effects(self):
        """The lines that tools have added to the file "effects" in the rig's folder."""
        path = self.folder / "effects"
        return path.read_text().splitlines() if path.exists() else []

    @property
    def requests(self):
        return list(self.server.requests)

    def operations(self):
        return self.query("SELECT status, attempts, settled_by FROM workflow_audit_operations ORDER BY key")

    def outcomes(self):
        return self.column("SELECT outcome FROM workflow_audit_attempts ORDER BY task_id, attempt")

    def verdicts(self):
        return self.column("SELECT status FROM workflow_audit_steps WHERE kind = 'reconciled' ORDER BY task_id, seq")

    def contradictions(self):
        """For each late success, whether it went against what had been settled."""
        return self.column("SELECT contradicts FROM workflow_audit_late_results ORDER BY attempt")
