"""An operator's desk: a small app, a scripted model, and the `workflow` command, in this process or in a real one."""

import json
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

from click.testing import CliRunner

from tests.support.sql import query
from tests.support.waiting import eventually
from workflow import Engine, load_app
from workflow.cli.main import main
from workflow.testing import call, refuse, say

# The order's id says how the refund behaves. Effects are lines in a file that the engine knows nothing of.
APP = '''
import resource, time
from pathlib import Path
from workflow import Agent, Applied, ToolContext, ToolError, tool

here = Path(__file__).parent
print("the app is loading")

def record(line):
    with (here / "effects").open("a") as effects:
        effects.write(line + "\\n")

@tool(key={key!r}, sensitive={sensitive!r})
def refund(ctx: ToolContext, order_id: str, cents: int) -> dict:
    """Refund an order."""
    print("the tool is running")
    if order_id == "missing":
        raise ToolError("ORDER_NOT_FOUND", "No such order")
    if order_id.startswith("down") and not (here / "up").exists():
        raise ConnectionError("before the effect")
    record(order_id)
    if order_id.startswith("lost"):
        raise ConnectionError("after the effect")
    if order_id == "fills-the-disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
    while order_id.startswith("slow") and not (here / "go").exists():
        time.sleep(0.01)
    return {{"refunded": order_id, "context": dict(ctx.context)}}

@tool(key="order_id", approval=True)
def wire(order_id: str, cents: int) -> str:
    """Send money."""
    record("wire " + order_id)
    return "sent"

support = Agent("support", tools=[refund, wire], delivery={delivery!r})
{more}
'''
RECONCILER = """
@refund.reconciler
def find_refund(ctx, order_id, cents):
    return Applied({"refunded": order_id})
"""
SECOND_AGENT = 'sales = Agent("sales")'


def model(turn):
    """The input is a tool and an order, as in "refund 42", or "refuse", or anything else to have it echoed."""
    name, _, order_id = turn.input.partition(" ")
    if name == "refuse":
        return refuse(order_id or "No.")
    if name not in ("refund", "wire"):
        return say(turn.last_message)
    return say("done") if turn.outputs else call(name, order_id=order_id, cents=98765)


class Desk:
    def __init__(self, folder, db, server):
        self.folder, self.db, self.server = Path(folder), db, server
        self.processes = []
        self.write_app()

    def write_app(self, more="", *, key="order_id", sensitive=(), delivery="plain"):
        # A new name each time, so that no cached bytecode is taken for it.
        self.app = self.folder / f"app_{uuid.uuid4().hex[:8]}.py"
        self.app.write_text(APP.format(more=more, key=key, sensitive=sensitive, delivery=delivery))

    def __call__(self, *words, exits=0):
        return invoke(*self._words(words), exits=exits)

    def json(self, *words, exits=0):
        return [json.loads(line) for line in self(*words, "--json", exits=exits).stdout.splitlines()]

    def task(self, id):
        return next(task for task in self.json("list") if task["id"] == id)

    def statuses(self):
        return dict(query(self.db, "SELECT id, status FROM workflow_tasks"))

    def submit(self, *inputs, agent="support", **options):
        """Each task's id is its input, with hyphens for spaces."""
        with Engine(load_app(str(self.app)), self.db, clock=options.pop("clock", None)) as engine:
            for input in inputs:
                engine.submit(agent, input, id=input.replace(" ", "-"), **options)

    def unknown(self, *orders):
        """The operation ids of refunds whose outcome is unknown, and whose deadlines are long past."""
        self.submit(*(f"refund {order}" for order in orders))
        blocked = {task["id"]: task["blocked"] for task in self.json("resume", exits=3)}
        query(self.db, "UPDATE workflow_operations SET quiet_at = 0")
        return [blocked[f"refund-{order}"]["operation_id"] for order in orders]

    def steps(self):
        return query(self.db, "SELECT * FROM workflow_steps ORDER BY task_id, seq")

    @property
    def effects(self):
        path = self.folder / "effects"
        return path.read_text().splitlines() if path.exists() else []

    def start(self, *words, program=("-m", "workflow"), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        self.processes.append(subprocess.Popen([sys.executable, *program, *self._words(words)], **pipes))
        return self.processes[-1]

    def start_inside_a_refund(self, *words, **options):
        process = self.start(*words, **options)
        eventually(lambda: self.effects or process.poll() is not None)
        assert self.effects, process.communicate()
        return process

    def close(self):
        for process in self.processes:
            with process:
                process.kill()

    def _words(self, words):
        """Adds `--db`, and `--app` where it is needed, unless they are given."""
        words = [str(word) for word in words]
        app = ["--app", str(self.app)] if words[0] in ("check", "accept", "run", "worker", "resume") else []
        return [*words, *([] if "--app" in words else app), *([] if "--db" in words else ["--db", self.db])]


def invoke(*words, exits=0):
    result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return result


def error_of(result):
    """The one line that a refusal prints."""
    lines = [line for line in result.stderr.splitlines() if line != "the app is loading"]
    assert result.stdout == "" and len(lines) == 1 and lines[0].startswith("Error: "), result.stdout + result.stderr
    return lines[0]


def copied(text, label):
    """The words of the command that is printed after `label`, as a shell would split them."""
    line = next(line for line in text.splitlines() if label in line)
    return shlex.split(line.partition(label)[2].partition("workflow ")[2])
