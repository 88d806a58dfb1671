"""How soon live text reaches watchers in another process than the worker's, and how many connections they open.

    uv run python -m benchmark.measure_watch [--postgres]

The delay runs from when the scripted server sends a word until a watcher has it. Half of the watchers share the tasks
that are being answered. Each of the others has a task of its own, which waits.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from sqlalchemy import event
from sqlalchemy.pool import Pool

from workflow import Agent, AsyncEngine, TextDelta
from workflow.testing import Reply, ScriptedServer, say
from workflow.testing.server.wire import Connection

from .measuring import parser_for, throwaway_database

WORDS, SECONDS_A_WORD, ANSWERS_AT_ONCE = 200, 0.03, 10
APP = 'from workflow import Agent\nagent = Agent("talker", model="scripted", delivery="stream")\n'


def model(turn):
    return Reply(say("".join(f"{turn.input}.{n} " for n in range(WORDS))), pace=SECONDS_A_WORD)


async def measure(url, folder, watchers, sent_at):
    talking = [f"talk-{watchers}-{n}" for n in range(min(watchers, ANSWERS_AT_ONCE))]
    idle = [f"idle-{watchers}-{n}" for n in range(watchers // 2)]
    async with AsyncEngine([Agent("talker"), Agent("idler")], url) as engine:
        await asyncio.gather(
            *(engine.submit("talker" if id in talking else "idler", id, id=id) for id in talking + idle)
        )
    delays, opened = [], []

    async def read(events):
        async for each in events:
            if isinstance(each, TextDelta):
                now = time.monotonic()
                delays.extend(now - sent_at[word] for word in each.text.split())

    def count(*_):
        opened.append(1)

    event.listen(Pool, "connect", count)
    async with AsyncEngine([], url) as web:
        quiet = [web.watch(id) for id in idle]
        busy = [web.watch(talking[n % len(talking)]) for n in range(watchers - len(idle))]
        await asyncio.gather(*map(anext, quiet + busy))
        command = [sys.executable, "-m", "workflow", "worker", "--app", "app.py", "--db", url, "--until-idle"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            await asyncio.wait_for(asyncio.gather(*map(read, busy)), 120)
    event.remove(Pool, "connect", count)
    if len(delays) != WORDS * len(busy):
        raise SystemExit(f"{len(delays)} words arrived, of {WORDS * len(busy)}.")
    cuts = statistics.quantiles(delays, n=100)
    milliseconds = {"median_ms": cuts[49], "p99_ms": cuts[98], "max_ms": max(delays)}
    return {"watchers": watchers, "connections": len(opened)} | {k: round(v * 1000) for k, v in milliseconds.items()}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--postgres", action="store_true", help="use a throwaway Postgres in place of SQLite")
    is_postgres, sent_at, send_event = parser.parse_args().postgres, {}, Connection.send_event

    def noting_the_time(connection, sent):
        sent_at[sent.get("delta", "").strip()] = time.monotonic()
        send_event(connection, sent)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "app.py").write_text(APP)
        url = stack.enter_context(throwaway_database("postgres" if is_postgres else "sqlite", fsync=True))
        os.environ.update(stack.enter_context(ScriptedServer(model)).env, WORKFLOW_STATE_DIR=str(folder))
        stack.enter_context(patch.object(Connection, "send_event", noting_the_time))
        for watchers in 1, 1000:
            print(json.dumps(asyncio.run(measure(url, folder, watchers, sent_at))), flush=True)


if __name__ == "__main__":
    main()
