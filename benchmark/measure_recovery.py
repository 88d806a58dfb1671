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

from tests.support.backups import copy_database
from tests.support.rig import Rig, turns
from tests.support.sql import query
from workflow.testing import call

from .fill import copying
from .measure_pruning import refund
from .measuring import parser_with_database, peak_mb_until_exit, throwaway_database

REAL = 100


def multiply(url, first, last):
    for statement in copying(first, last, "{task} NOT LIKE '%-%'"):
        query(url, statement)


def measure(damaged, restored, folder, tasks):
    with Rig(damaged) as rig:
        engine = rig.engine(refund)
        for order in range(REAL):
            engine.submit("clerk", turns(call("refund", order=str(order))))
        engine.resume()
    kept = tasks // REAL * 9 // 10
    multiply(damaged, 1, kept - 1)
    copy_database(damaged, restored, folder)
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
