"""Carry on an app's unfinished tasks, as `workflow resume --json` does, with the same exit codes.

    python scripts/resume.py APP [ID...]

The log is the one at --db, at WORKFLOW_DATABASE_URL, or ./workflow.db.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
from contextlib import redirect_stdout, suppress
from typing import TextIO

from workflow import AsyncEngine, DatabaseError, Status, WorkflowError, load_app


def stop_on_signals(engine: AsyncEngine) -> None:
    """The first lets running tools finish and be recorded. The second exits at once."""
    loop, numbers = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)

    def stop(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: os._exit(3))
        loop.call_soon_threadsafe(engine.stop)
        with suppress(OSError):  # Ctrl-C also ends whatever reads our pipe
            os.write(2, b"Stopping once the running tools have finished. A second signal exits at once.\n")

    for number in numbers:
        signal.signal(number, stop)


async def resume(engine: AsyncEngine, ids: list[str], results: TextIO) -> int:
    statuses = set()
    stop_on_signals(engine)
    async with engine:
        try:
            async for task in engine.resuming(ids or None):
                print(json.dumps(task.to_json()), file=results, flush=True)
                statuses.add(task.status)
            # Tasks that a live worker holds were passed over.
            for agent in () if ids else engine.agents:
                statuses.update(await engine.counts(agent=agent, status="running"))
        except DatabaseError as error:
            print(f"Error: {error}", file=sys.stderr)
            return 3
    if stop := engine.last_stop:
        print(f"Stopped early ({stop.code}): {stop.message}" if stop.code else stop.message, file=sys.stderr)
    if statuses & {Status.FAILED, Status.CANCELLED}:
        return 1
    return 3 if engine.last_stop or statuses - {Status.COMPLETED} else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("app", help="a Python file or a module's name")
    parser.add_argument("ids", nargs="*", help="by default, every unfinished task that no live worker holds")
    parser.add_argument("--db", metavar="URL")
    arguments = parser.parse_args()

    results = sys.stdout
    try:
        with redirect_stdout(sys.stderr):  # what the app prints is not a result
            engine = AsyncEngine(load_app(arguments.app), arguments.db, masked=True, set_up=False)
            return asyncio.run(resume(engine, arguments.ids, results))
    except WorkflowError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
