"""Runs one framework's program for each line of input, in a process of its own that shares only the imports."""

import importlib
import json
import multiprocessing
import os
import sys

from workflow import AsyncLedger, Ledger  # noqa: F401

program = importlib.import_module(f"{__package__}.{sys.argv[1]}")


def run(folder, prompt, guarded):
    os.chdir(folder)
    os.environ["WORKFLOW_STATE_DIR"] = f"{folder}/state"  # each folder stands for another host, with a log of its own
    os.dup2(2, 1)
    answer = program.main(prompt, guarded)
    with open("answer", "w") as file:
        file.write(answer)


for line in sys.stdin:
    process = multiprocessing.get_context("fork").Process(target=run, kwargs=json.loads(line))
    process.start()
    process.join()
    print(process.exitcode, flush=True)
