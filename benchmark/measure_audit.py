"""Times look-ups, reports, verify, seals and export on a large log, and prints a Markdown table.

    python -m benchmark.measure_audit sqlite|postgres [--steps 1000000]

The log is the audit tests' history, made by the engine and multiplied in SQL with new ids.
"""

import resource
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import text

from tests.support.history import fill, shop_at
from tests.support.sql import column, connect, query
from workflow import Operator
from workflow.audit.reports import REPORTS
from workflow.database import tables

from .measuring import parser_with_database, throwaway_database

LOOK_UPS = {
    "task_id": "tasks steps responses calls attempts validations decisions",
    "operation_id": "operations calls attempts decisions",
    "call_id": "calls attempts",
    "response_id": "responses calls",
    "request_id": "responses",
}
SAMPLES = 10
# A child's own high-water mark: the figure that wait4 gives starts from this process's.
MEASURED_COMMAND = """
import atexit, sys
from workflow.cli.main import main
atexit.register(lambda: print(next(l for l in open("/proc/self/status") if "VmHWM" in l), end="", file=sys.stderr))
main()
"""


def copy_of(name):
    if name in ("id", "task_id", "parent_id", "operation_id", "response_id", "request_id"):
        return f"{name} || '-' || n"
    if name in ("call_id", "content", "masked"):
        return f"replace(replace({name}, 'call_t', 'call_' || n || 't'), 'user-0', 'user-' || n)"
    if name == "facts":
        return """replace(facts, '"parent":["replay"', '"parent":["replay-' || n || '"')"""
    return f"{name} - n * 600" if name in ("at", "created_at", "finished_at", "started_at", "settled_at") else name


def multiply(url, steps):
    copies = (steps - 1) // column(url, "SELECT count(*) FROM workflow_steps")[0]
    for table in tables.tasks, tables.operations, tables.steps, tables.events:
        names = [each.name for each in table.c if each is not tables.events.c.id]
        query(
            url,
            f"""
            INSERT INTO {table.name} ({", ".join(names)})
            WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {copies})
            SELECT {", ".join(copy_of(name) for name in names)} FROM numbers CROSS JOIN {table.name}
            {"" if url.startswith("sqlite") else "ORDER BY n"}""",
        )
    # The copies' ids are not those of their keys, which an agent takes for a changed key until that is accepted.
    query(url, f"UPDATE {tables.keyed_tools.name} SET accepted_at = {time.time()}")
    if not url.startswith("sqlite"):
        query(url, "ANALYZE")  # as autovacuum would have


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def row(name, figure):
    print(f"| {name} | {figure} |", flush=True)


def look_ups(url):
    with connect(url) as connection, Operator(url) as operator:
        for key, views in LOOK_UPS.items():
            some = f"SELECT {key} FROM workflow_steps WHERE {key} IS NOT NULL AND task_id LIKE 'refund-%' LIMIT 20000"
            ids = column(url, some)
            ids = ids[:: max(1, len(ids) // SAMPLES)]
            slowest = {}
            for view in views.split():
                look_up = text(f"SELECT * FROM workflow_audit_{view} WHERE {key} = :id")
                slowest[view] = max(
                    timed(lambda q, id: connection.execute(q, {"id": id}).all(), look_up, id) for id in ids
                )
            view = max(slowest, key=slowest.get)
            timeline = max(timed(operator.timeline, id) for id in ids)
            row(f"Look-up by `{key}`", f"{slowest[view] * 1000:.1f} ms ({view}); timeline {timeline * 1000:.0f} ms")


def reports(url):
    with Operator(url) as operator:
        for name in REPORTS:
            row(f"`audit {name}`", f"{timed(operator.audit, name):.2f} s")


def children_cpu_seconds():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def command(url, *arguments):
    began, cpu = time.perf_counter(), children_cpu_seconds()
    ran = subprocess.run(
        [sys.executable, "-c", MEASURED_COMMAND, *arguments, "--db", url],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        check=True,
    )
    megabytes = int(ran.stderr.split()[-2]) / 1024
    seconds = f"{time.perf_counter() - began:.1f} s, {children_cpu_seconds() - cpu:.1f} s of CPU"
    row(f"`{' '.join(arguments)}`", f"{seconds}, {megabytes:.0f} MB")


def seals(url):
    with tempfile.TemporaryDirectory() as folder:
        command(url, "seal", "--output", f"{folder}/seal")
        row("The seal's size", f"{Path(folder, 'seal').stat().st_size / 1e6:.0f} MB")
        command(url, "verify", "--seal", f"{folder}/seal")


def one_person(url):
    with Operator(url) as operator:
        for user in "user-7", "nobody":
            where = {"context.user": user}
            seconds = timed(lambda where=where: operator.ids(where=where))
            row(f"`where` for {len(operator.ids(where=where))} tasks", f"{seconds:.2f} s")


def tasks_beside_an_export(url):
    export = threading.Thread(target=command, args=(url, "export", "calls"))
    with shop_at(url) as shop:
        export.start()
        statuses = []
        while export.is_alive():
            statuses.append(shop.run(f"beside-{len(statuses)}", "refund", tenant=f"t{len(statuses)}").status)
    row("Tasks run beside that export", f"{statuses.count('completed')} of {len(statuses)} completed")


@contextmanager
def large_log(description):
    """Builds the log that the command line asks for, prints the table's heading, and gives the URL."""
    parser = parser_with_database(description)
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with throwaway_database(arguments.database) as url:
        with shop_at(url) as shop:
            fill(shop, url)
            shop.run("person", context={"user": "user-0"})
        multiply(url, arguments.steps)
        steps, tasks = (column(url, f"SELECT count(*) FROM workflow_{name}")[0] for name in ("steps", "tasks"))
        row(f"{steps:,} steps, {tasks:,} tasks", arguments.database)
        row("---", "---")
        yield url


def main():
    with large_log(__doc__) as url:
        look_ups(url)
        reports(url)
        one_person(url)
        command(url, "verify")
        seals(url)
        command(url, "export")
        tasks_beside_an_export(url)


if __name__ == "__main__":
    main()
