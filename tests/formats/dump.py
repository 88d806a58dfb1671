"""Writes a log with a task in every status, and dumps it from each database. Needs Postgres and its pg_dump.

    python -m tests.formats.dump v1

A released format's folder never changes. For a new format, copy the last one's app.py and rows.csv to a new folder.
"""

import multiprocessing
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import chdir, closing
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path

import psycopg

from tests.support.postgres import Postgres
from workflow import Engine, Status, StepStored
from workflow.testing import Fault, ScriptedServer, SettableClock

# Long ago, so that every lease and timer in a dump has run out wherever it is restored.
WRITTEN_AT = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
SCHEMA = "dumped_log"


def engine_at(minute, app, url):
    socket.gethostname = lambda: "worker-host"
    clock = SettableClock()
    engine = Engine([app.agent], url, clock=clock)
    engine.open()  # this sets the clock by the database's
    clock.set(WRITTEN_AT + 60 * minute)
    return engine


def run_and_die(minute, module, url, id, request):
    os.environ["DIE_AFTER_THE_EFFECT"] = "1"
    with engine_at(minute, import_module(module), url) as engine:
        engine.run("shop", request, id=id)


def kill_inside(minute, app, url, id, request):
    worker = multiprocessing.get_context("spawn").Process(
        target=run_and_die, args=(minute, app.__name__, url, id, request)
    )
    worker.start()
    worker.join()
    assert worker.exitcode == -signal.SIGKILL


def write_log(app, url, server):
    kill_inside(0, app, url, "unknown", "mail U1")
    with engine_at(5, app, url) as engine:
        engine.resume()
        engine.run("shop", "mail U1", id="waiting")
        engine.run("shop", "refund C1 500", id="completed", tenant="acme", context={"user": "u1"}, metadata={"n": 1})
        engine.run("shop", "mail C1", id="follow-up", tenant="acme", follows="completed")
        engine.run("shop", "refund E1 500", id="erased")
        engine.erase("erased", by="operator", reason="Asked to")
        engine.run("shop", "refund A1 20000", id="approval")
        engine.run("shop", "refund X1 20000", id="cancelled")
        engine.cancel("cancelled", by="operator", reason="A mistake")
        engine.batch("shop", Path(app.__file__).with_name("rows.csv"), submit_only=True)
        engine.wait("row-1")
        engine.submit("shop", "refund Q1 500", id="queued")

        server.script = [app.model, Fault.http(400, "invalid_prompt")]
        engine.run("shop", "refund F1 500", id="failed")
        server.script = [app.model, Fault.http(503, retry_after=500)]
        for event in engine.stream("shop", "refund T1 500", id="timer"):
            if isinstance(event, StepStored) and event.kind == "waiting":
                engine.stop()
        server.script = app.model
    kill_inside(10, app, url, "running", "refund R1 500")
    with engine_at(10, app, url) as engine:
        assert {task.status for task in engine.list()} == set(Status), engine.counts()


def dump_sqlite(write):
    write("sqlite:///workflow.db")
    with closing(sqlite3.connect("workflow.db")) as connection:
        return "\n".join(connection.iterdump()) + "\n"


def dump_postgres(write):
    with Postgres() as postgres:
        with psycopg.connect(postgres.url) as connection:
            connection.execute(f"CREATE SCHEMA {SCHEMA}")
        write(f"{postgres.url}?options=-csearch_path%3D{SCHEMA}")
        command = [postgres.binaries / "pg_dump", "--inserts", "--no-owner", f"--schema={SCHEMA}", postgres.url]
        dump = subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
    # Without psql's commands and the session's settings, it restores into whichever schema is current.
    dump = re.sub(r"(?m)^(--|\\|SET |SELECT pg_catalog\.set_config|CREATE SCHEMA |$).*\n", "", dump)
    return dump.replace(f"search_path TO '{SCHEMA}'", "search_path FROM CURRENT").replace(f"{SCHEMA}.", "")


def main(version):
    app = import_module(f"tests.formats.{version}.app")
    folder = Path(app.__file__).parent
    for name, dump in ("sqlite", dump_sqlite), ("postgres", dump_postgres):
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch), ScriptedServer(app.model) as server:
            # A killed worker leaves its lock's folder behind.
            os.environ.update(server.env, TMPDIR=scratch)
            text = dump(lambda url: write_log(app, url, server)).replace(scratch, "/tmp")
            assert "Traceback" not in text, "a traceback would name this machine's paths"
            (folder / f"{name}.sql").write_text(text, encoding="utf-8")
            shutil.copy(app.LEDGER, folder / f"{name}-ledger.txt")
        print(f"Wrote {folder / name}.sql")


if __name__ == "__main__":
    main(*sys.argv[1:])
