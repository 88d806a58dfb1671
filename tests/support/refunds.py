"""Runs the real command on `refunds_app`, against a model that refunds the last word of its input."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.sql import column
from workflow import Engine
from workflow.testing import ScriptedServer, call, refuse, say

APP = str(Path(__file__).with_name("refunds_app.py"))


def model(turn):
    if turn.input.startswith("Refuse"):
        return refuse("No.")
    return say(turn.outputs[0]["data"]["refunded"]) if turn.outputs else call("refund", order_id=turn.input.split()[-1])


def write_rows(path, orders):
    """A row for each order, with the ids r0, r1 and so on."""
    with open(path, "w") as file:
        file.writelines(
            json.dumps({"id": f"r{n}", "input": f"Refund {order}"}) + "\n" for n, order in enumerate(orders)
        )
    return path


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


class Refunds(ExitStack):
    """Leaving it kills the processes that it started. Their stderr is in `errors`."""

    def __init__(self, folder, database):
        super().__init__()
        self.folder, self.database = Path(folder), database
        self.ledger, self.errors = self.folder / "refunds.txt", self.folder / "stderr.txt"
        self.ledger.touch()
        self.server = self.enter_context(ScriptedServer(model))
        self.env = self.server.env | {
            "REFUNDS": str(self.ledger),
            "WORKFLOW_APP": APP,
            "WORKFLOW_DATABASE_URL": database,
        }

    def start(self, *arguments, program=("-m", "workflow"), **env):
        with self.errors.open("a") as errors:
            process = subprocess.Popen(
                [sys.executable, *program, *map(str, arguments)],
                env=os.environ | self.env | env,
                cwd=self.folder,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def refunded(self):
        return sorted(line.split()[0] for line in self.ledger.read_text().splitlines())

    def process_of(self, order):
        """The id of the process that refunded the order, if one has."""
        lines = (line.split() for line in self.ledger.read_text().splitlines())
        return next((int(line[2]) for line in lines if line[0] == order), None)


def kill_batch_repeatedly(shop, rows, kills, seed):
    """Run one command until it has been killed `kills` times, and then to its end.

    Yields each run's exit code, and how many rows had been submitted and refunded by then.

    The rows have no ids, so a rerun must also be recognised. The first kills fall around submission, the last as the
    output is written, and the rest after random numbers of refunds.
    """
    (shop.folder / "in.csv").write_text("order\n" + "".join(f"{n:07}\n" for n in range(rows)))
    command = ["batch", "in.csv", "--template", "Refund {order}", "--output", "out.jsonl"]
    chance, early = random.Random(seed), 1 + kills // 10
    with Engine([], shop.database):
        pass  # the tables, so that they can be watched from the start

    def submitted():
        return column(shop.database, "SELECT count(*) FROM workflow_tasks")[0]

    def refunded():
        return shop.ledger.read_bytes().count(b"\n")

    def writing():
        return len(list(shop.folder.glob(".workflow-*.tmp")))

    moments = [(submitted, count) for count in sorted(chance.sample(range(1, rows // 2), early))]
    moments += [(refunded, count) for count in sorted(chance.sample(range(1, rows), kills - early - 1))]
    for progress, count in [*moments, (writing, 1)]:
        # Past where the last run got to, or this one would be killed before it had done anything.
        target = min(max(count, progress() + 1), rows)
        process = shop.start(*command, REFUND_TIMEOUT="3")
        while process.poll() is None and progress() < target:
            time.sleep(0.005)
        process.kill()
        yield process.wait(), submitted(), refunded()
    yield shop.start(*command).wait(), submitted(), refunded()
