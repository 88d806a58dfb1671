"""A real process that runs one task and is killed at a chosen moment."""

import os
import pickle
import signal

from tests.proof.world import Ledger, tools
from tests.support.forking import fork
from workflow import Agent, Engine
from workflow.testing import Point, SettableClock

# A resume that waited for this lease would never end.
LEASE_SECONDS = 1_000_000
INSIDE = "inside the tool"


def start(*arguments):
    return fork(_run, *arguments, daemon=True)


def _run(database, environment, ledger_file, effect, moment):
    """`moment` is INSIDE, a Point (it dies just after the next commit), or None (it is killed from outside)."""
    os.environ.update(environment)
    ledger, passed = Ledger(SettableClock()), []

    def enter(ctx, name, act):
        result = act()
        ledger_file.write_bytes(pickle.dumps(ledger.sent))
        if moment == INSIDE:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    def probe(name):
        passed.append(name)
        if isinstance(moment, Point) and name == "after commit" and passed.count(moment.name) == moment.occurrence:
            os.kill(os.getpid(), signal.SIGKILL)

    agent = Agent("shop", tools=[tools(ledger, enter)[effect]])
    with Engine([agent], database, lease=LEASE_SECONDS, probe=probe) as engine:
        engine.run(agent, "Order 42", id="task")
