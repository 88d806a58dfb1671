"""Engines on one database, with a model that makes whichever calls a task's input lists.

with Rig(database) as rig:
    task = rig.engine(refund).run("clerk", turns(call("refund", order_id="42")))
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from threading import Event

from tests.support.sql import column, query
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
    replies = json.loads(turn.input)
    return replies[turn.number] if turn.number < len(replies) else say("done")


@cache
def model():
    return ScriptedServer(_follow_the_input).start()


@cache
def _client():
    return model().client()


def codes(task):
    """What the model was told of each call: "ok", "replayed", an error's code, or None for nothing."""
    envelopes = [call.envelope for call in task.calls]
    return [each and (each["error"]["code"] or ("replayed" if each.get("replayed") else "ok")) for each in envelopes]


def data(task):
    return [call.envelope["data"] for call in task.calls]


class Rig:
    def __init__(self, url):
        self.url, self.clock = url, StoppedClock()
        self._engines, self._latches = ExitStack(), []
        self._threads = ThreadPoolExecutor(16)
        self._requests_before = len(model().requests)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for latch in self._latches:
            latch.open()
        self._engines.close()
        self._threads.shutdown()

    def agent(self, *tools, name="clerk", **options):
        return Agent(name, tools=tools, **{"client": _client()} | options)

    def open(self, *agents, **options):
        return self._engines.enter_context(Engine(agents, self.url, **{"clock": self.clock, "lease": LEASE} | options))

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

    @property
    def requests(self):
        return model().requests[self._requests_before :]

    def query(self, statement, **parameters):
        return query(self.url, statement, **parameters)

    def column(self, statement, **parameters):
        return column(self.url, statement, **parameters)

    def operations(self):
        return self.query("SELECT status, attempts, settled_by FROM workflow_audit_operations ORDER BY key")

    def outcomes(self):
        return self.column("SELECT outcome FROM workflow_audit_attempts ORDER BY task_id, attempt")

    def verdicts(self):
        return self.column("SELECT status FROM workflow_audit_steps WHERE kind = 'reconciled' ORDER BY task_id, seq")

    def contradictions(self):
        """For each late success, whether it went against what had been settled."""
        return self.column("SELECT contradicts FROM workflow_audit_late_results ORDER BY attempt")
