"""Measures what waiting tasks cost an idle worker, and how soon a delivery starts its task.

    python -m benchmark.measure_waiting sqlite|postgres [--tasks 100000] [--seconds 20] [--deliveries 50]

The worker is a real `workflow worker`. The waiting tasks are real ones, multiplied in SQL. Needs Linux.
"""

import os
import random
import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.rig import Rig, turns
from tests.support.waiting import eventually
from workflow import Agent, Engine, Pending, tool
from workflow.testing import call

from .databases import PostgresDatabase, SqliteFile
from .fill import multiply_rows
from .measuring import parser_with_database, throwaway_database

WARM_UP = 5


@tool(key="order")
def sign(order: str) -> Pending:
    return Pending(3 * 86400)


clerk = Agent("clerk", tools=[sign])


def cpu_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def idle(pid, database, seconds):
    """The shares of a core that the worker and the server use, and the worker's memory."""
    server = getattr(database, "server_cpu_seconds", float)
    time.sleep(2)
    before, began = (cpu_seconds(pid), server()), time.monotonic()
    time.sleep(seconds)
    took = time.monotonic() - began
    shares = (cpu_seconds(pid) - before[0]) / took, (server() - before[1]) / took
    return "worker {:.2%} of a core, server {:.2%}".format(*shares) + f", {resident_mb(pid):.0f} MB"


def delivery_ms(rig, engine, task):
    """From the call of `deliver` to the first step that the worker takes, which it does once it holds the task."""
    time.sleep(random.uniform(0, 0.5))  # so that it comes at any point between two polls
    began = time.time()
    engine.deliver(task.waiting.operation_id, result="signed", by="measure")
    time.sleep(0.15)
    resumed = "SELECT at FROM workflow_steps WHERE task_id = :id AND seq > :seq ORDER BY seq LIMIT 1"
    started = eventually(lambda: rig.column(resumed, id=task.id, seq=task.state.seq))[0]
    return 1000 * (started - began)


def main():
    parser = parser_with_database(__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--deliveries", type=int, default=50)
    given = parser.parse_args()
    with ExitStack() as stack:
        url = stack.enter_context(throwaway_database(given.database))
        database = (
            PostgresDatabase(url, url)
            if given.database == "postgres"
            else SqliteFile(Path(url.removeprefix("sqlite:///")))
        )
        rig = stack.enter_context(Rig(database.url))
        engine = stack.enter_context(Engine([clerk], database.url))
        few = given.deliveries + WARM_UP
        tasks = [engine.run(clerk, turns(call("sign", order=str(number)))) for number in range(few)]
        command = ("worker", "--app", "benchmark.measure_waiting", "--db", database.url)
        worker = rig.spawn(*command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        worker.stderr.readline()  # it has started
        print(f"Idle with {few:,} waiting: {idle(worker.pid, database, given.seconds)}")
        multiply_rows(database, copies=-(-given.tasks // few) - 1)
        print(f"Idle with {engine.counts()['waiting']:,} waiting: {idle(worker.pid, database, given.seconds)}")
        took = [delivery_ms(rig, engine, task) for task in tasks][WARM_UP:]
        print(f"Delivery to start, {len(took)} times: median {statistics.median(took):.0f} ms, most {max(took):.0f} ms")


if __name__ == "__main__":
    main()
