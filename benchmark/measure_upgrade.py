"""Upgrades a large log of release 0.1.0: killed half way, and then again to the end. Exits 1 if anything is amiss.

    python -m benchmark.measure_upgrade sqlite|postgres [--steps 1000000]

The log is the dump in tests/formats/v1, with copies of two of its tasks. Of every hundred copies, one is blocked on an
unknown outcome, and the others have made a refund. It needs Linux.
"""

import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, chdir, contextmanager

from sqlalchemy import text

from tests.formats.restoring import effects, restore
from tests.formats.upgrading import HALF_WAY, columns_in, contents, kept_by_an_upgrade, upgrade
from tests.formats.v1 import app
from tests.support.sql import column, connect, query
from workflow import Engine
from workflow.testing import ScriptedServer

from .measuring import parser_with_database, throwaway_database

# Each task that is copied, with its order.
ORIGINALS = {"row-1": "B1", "unknown": "U1"}
TASK_IDS = {"workflow_tasks": "id", "workflow_operations": "task_id", "workflow_steps": "task_id"}


def copy_of(number):
    """With the id that 0.1.0 would have given its operation, since a worker checks those when it starts."""
    original = "row-1" if number % 100 else "unknown"
    order = f"{ORIGINALS[original]}-{number}"
    anywhere = {"tenant": None, "task_id": "", "call_id": "", "salt": None}
    if original == "row-1":
        named = app.refund.identifier.identify({"order_id": order, "cents": 100}, **anywhere)
    else:
        named = app.mail.identifier.identify({"order_id": order}, key=(order, "receipt"), **anywhere)
    copy = {"copy_id": f"copy-{number}", "original": original, "old_order": ORIGINALS[original], "new_order": order}
    return copy | {"new_operation": named.operation_id, "new_digest": named.digest}


def multiply(url, steps):
    per_task = dict(query(url, "SELECT id, last_seq FROM workflow_tasks"))
    copies = []
    while steps > 0:
        copies.append(copy_of(len(copies)))
        steps -= per_task[copies[-1]["original"]]
    words = {name: f"replace({name}, old_order, new_order)" for name in ("content", "masked", "key")}
    changed = words | {"operation_id": "CASE WHEN operation_id IS NOT NULL THEN new_operation END"}
    changed |= {"digest": "new_digest", "facts": "replace(facts, old_digest, new_digest)"}
    digests = dict(query(url, "SELECT task_id, digest FROM workflow_operations"))
    copies = [copy | {"old_digest": digests[copy["original"]]} for copy in copies]
    columns = columns_in(url)
    with connect(url) as connection:
        connection.execute(text(f"CREATE TEMPORARY TABLE copies ({' TEXT, '.join(copies[0])} TEXT)"))
        connection.execute(text(f"INSERT INTO copies VALUES (:{', :'.join(copies[0])})"), copies)
        for table, task_id in TASK_IDS.items():
            values = changed | {"id": "new_operation"} | {task_id: "copy_id"}
            selected = ", ".join(values.get(name, name) for name in columns[table])
            connection.execute(text(f"CREATE TEMPORARY TABLE {table}_before AS SELECT * FROM {table}"))
            joined = f"copies CROSS JOIN {table}_before WHERE {task_id} = original"
            connection.execute(text(f"INSERT INTO {table} SELECT {selected} FROM {joined}"))
    if url.startswith("postgres"):
        query(url, "ANALYZE")  # as autovacuum would have


@contextmanager
def timed(what):
    began, before = time.monotonic(), sum(os.times()[:4])
    yield
    print(f"{what}: {time.monotonic() - began:.1f} s, and {sum(os.times()[:4]) - before:.1f} s of CPU outside Postgres")


def require(is_so, what):
    print("ok:" if is_so else "NOT SO:", what)
    if not is_so:
        sys.exit(1)


def measure(url, steps):
    restore(app, url)
    multiply(url, steps)
    columns = columns_in(url)
    kept = kept_by_an_upgrade(columns)
    before, done_before = contents(url, kept), effects(app)
    print(", ".join(f"{before[table][0]:,} {table.removeprefix('workflow_')}" for table in TASK_IDS))

    require(upgrade(url, killed_after=HALF_WAY).exit_code == -signal.SIGKILL, "the first upgrade was killed")
    revision = column(url, "SELECT version_num FROM workflow_alembic_version")
    require((revision, columns_in(url)) == (["0002"], columns), "it left the schema as it was")
    with timed("The second upgrade"):
        second = upgrade(url)
    require(second.exit_code == 0, second.printed.splitlines()[0])
    print(f"Its peak memory: {second.peak_bytes / 1e6:.0f} MB")
    require(contents(url, kept) == before, "every row is as it was")

    with Engine([app.agent], url) as engine:
        with timed("The first start of the app"):
            engine.prepare()
        with timed("Resuming"):
            engine.resume()
        require(engine.ids(status=["queued", "running"]) == [], "the unfinished tasks resumed")
        replayed = engine.run("shop", "refund B1-1 100").calls[0].envelope
        require(replayed.get("replayed"), "an old refund is replayed")
        require(engine.run("shop", "refund b1-1 100").blocked.reason == "lookalike", "and is found in another spelling")
        require(effects(app) == sorted([*done_before, "refund:B2", "refund:Q1"]), "each effect happened once")
        with timed("Verifying the whole log"):
            breaches = engine.verify()
        require(breaches == [], f"there are no breaches {breaches[:3] or ''}")


def main():
    parser = parser_with_database(__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if arguments.steps < 100:
        parser.error("--steps must be at least 100")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(chdir(folder))
        os.environ.update(stack.enter_context(ScriptedServer(app.model)).env, WORKFLOW_STATE_DIR=folder)
        measure(stack.enter_context(throwaway_database(arguments.database, fsync=True)), arguments.steps)


if __name__ == "__main__":
    main()
