"""Times `workflow recover --from-log` on a backup that lacks a tenth of the damaged log's tasks.

    python -m benchmark.measure_recovery sqlite|postgres [--tasks 10000 100000]

A hundred real tasks, each with one refund, are multiplied in SQL.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.backups import postgres_tool, sqlite_backup
from tests.support.rig import Rig, turns
from tests.support.sql import query
from workflow.database import tables
from workflow.testing import call

from .fill import IDENTIFIERS
from .measure_pruning import refund
from .measuring import parser_with_database, peak_mb_until_exit, throwaway_database

REAL = 100


def multiply(url, first, last):
    for table in tables.tasks, tables.operations, tables.steps:
        names = [column.name for column in table.columns]
        values = [f"{name} || '-' || n" if name in IDENTIFIERS else name for name in names]
        is_real = f"{'id' if table is tables.tasks else 'task_id'} NOT LIKE '%-%'"
        numbers = f"WITH RECURSIVE numbers (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})"
        copies = f"SELECT {', '.join(values)} FROM numbers CROSS JOIN {table.name} WHERE {is_real}"
        query(url, f"INSERT INTO {table.name} ({', '.join(names)}) {numbers} {copies}")


def measure(damaged, restored, folder, tasks):
    with Rig(damaged) as rig:
        engine = rig.engine(refund)
        for order in range(REAL):
            engine.submit("clerk", turns(call("refund", order=str(order))))
        engine.resume()
    kept = tasks // REAL * 9 // 10
    multiply(damaged, 1, kept - 1)
    if damaged.startswith("sqlite"):
        sqlite_backup(*(url.removeprefix("sqlite:///") for url in (damaged, restored)))
    else:
        postgres_tool("pg_dump", "--format=custom", f"--file={folder / 'backup'}", damaged)
        postgres_tool("pg_restore", f"--dbname={restored}", folder / "backup")
    multiply(damaged, kept, tasks // REAL - 1)
    command = [sys.executable, "-m", "workflow", "recover", "--db", restored, "--from-log", damaged, "--json"]
    began, cpu = time.monotonic(), sum(os.times()[2:4])
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    peak = peak_mb_until_exit(process)
    seconds, cpu = time.monotonic() - began, sum(os.times()[2:4]) - cpu
    copied = json.load(process.stdout)["tasks"]
    print(f"{tasks:,} tasks, {copied:,} copied: {seconds:.1f} s, {cpu:.1f} s of CPU, {peak:.0f} MB", flush=True)


def main():
    parser = parser_with_database(__doc__)
    parser.add_argument("--tasks", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()
    for tasks in arguments.tasks:
        with (
            throwaway_database(arguments.database) as damaged,
            throwaway_database(arguments.database) as restored,
            tempfile.TemporaryDirectory() as folder,
        ):
            measure(damaged, restored, Path(folder), tasks)


if __name__ == "__main__":
    main()
