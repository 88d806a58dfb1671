"""Runs the real command on `refunds_app`, against a model that refunds the last word of its input."""

import json
import random
import subprocess
import time
from pathlib import Path

from tests.support.rig import Rig
from workflow import Engine
from workflow.testing import call, refuse, say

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


class Refunds(Rig):
    """The stderr of the processes that it starts is in `errors`."""

    def __init__(self, url, folder):
        super().__init__(url, model, folder=folder)
        self.ledger, self.errors = self.folder / "effects", self.folder / "stderr.txt"
        self.ledger.touch()

    @property
    def env(self):
        return super().env | {"REFUNDS": str(self.ledger), "WORKFLOW_APP": APP, "WORKFLOW_DATABASE_URL": self.url}

    def start(self, *words, program=("-m", "workflow"), **env):
        with self.errors.open("a") as errors:
            return self.spawn(*words, program=program, env=env, stdout=subprocess.DEVNULL, stderr=errors)

    def refunded(self):
        return sorted(line.split()[0] for line in self.effects)

    def process_of(self, order):
        """The id of the process that refunded the order, if one has."""
        return next((int(line[2]) for line in map(str.split, self.effects) if line[0] == order), None)


def kill_batch_repeatedly(shop, rows, kills, seed):
    """Run one command until it has been killed `kills` times, and then to its end.

    Yields each run's exit code, and how many rows had been submitted and refunded by then.

    The rows have no ids, so a rerun must also be recognised. The first kills fall around submission, the last as the
    output is written, and the rest after random numbers of refunds.
    """
    (shop.folder / "in.csv").write_text("order\n" + "".join(f"{n:07}\n" for n in range(rows)))
    command = ["batch", "in.csv", "--template", "Refund {order}", "--output", "out.jsonl"]
    chance, early = random.Random(seed), 1 + kills // 10
    with Engine([], shop.url):
        pass  # the tables, so that they can be watched from the start

    def submitted():
        return shop.value("SELECT count(*) FROM workflow_tasks")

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
