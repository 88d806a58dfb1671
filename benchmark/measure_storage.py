"""Where the bytes of the benchmark's 200-call task go, on both databases. Needs Postgres and a C compiler.

    uv run python -m benchmark.measure_storage

It takes each part out of a throwaway log in turn, and measures what is left as the benchmark does. The last column
is what the log would take if that part and all those above it could be had for nothing.
"""

import json
import sqlite3
from contextlib import ExitStack, closing

import psycopg

from .rig import Rig, new_jobs
from .setting import Entrant

CALLS = 200
CHANGING = ("id", "created_at", "completed_at", "output", "usage")
AFTER_THE_PLAN = "kind IN ('tool_started', 'tool_finished', 'function_call_output')"


def connect(database):
    if database.url.startswith("sqlite"):
        return closing(sqlite3.connect(database.path, isolation_level=None))
    return psycopg.connect(database.url, autocommit=True)


def keep_of_responses(*members):
    def cut(database):
        mark = "?" if database.url.startswith("sqlite") else "%s"
        update = f"UPDATE workflow_steps SET content = {mark} WHERE task_id = {mark} AND seq = {mark}"
        responses = database.execute("SELECT task_id, seq, content FROM workflow_steps WHERE kind = 'response'")
        with connect(database) as connection:
            for task_id, seq, content in responses:
                kept = {name: value for name, value in json.loads(content).items() if name in members}
                connection.execute(update, (json.dumps(kept, separators=(",", ":")), task_id, seq))

    return cut


def run(*statements):
    return lambda database: [database.execute(statement) for statement in statements]


PARTS = {
    "The members of a response that are the same on every turn": keep_of_responses(*CHANGING),
    "A response's id and usage, most of which are columns too": keep_of_responses(
        "created_at", "completed_at", "output"
    ),
    "The worker's name on every step": run("UPDATE workflow_steps SET actor = ''"),
    "Ids and names that an earlier step of the turn has": run(
        f"UPDATE workflow_steps SET operation_id = NULL, name = NULL WHERE {AFTER_THE_PLAN}",
        "UPDATE workflow_steps SET response_id = NULL, item_id = NULL WHERE kind = 'function_call'",
    ),
    "The definition, versions, timeouts and deadline of each request and attempt": run(
        "UPDATE workflow_steps SET facts = NULL, sdk_version = NULL"
    ),
    "The indexes that find a task by any id": run(
        *(f"DROP INDEX workflow_steps_{name}_id" for name in ("call", "operation", "response", "request"))
    ),
    "The operations": run("DELETE FROM workflow_operations"),
    "The results": run("UPDATE workflow_steps SET content = NULL WHERE kind = 'function_call_output'"),
}


def sizes(rig, entrant, calls):
    """Of a log that holds a task for each number of calls: whole, and then after each cut."""
    with rig.database(entrant) as database:
        with rig.client(rig.setting(entrant, database, result_bytes=1000, max_turns=CALLS + 1)) as client:
            for each in calls:
                client.do("run", new_jobs(1, calls=each))
        on_table = "" if entrant.database == "sqlite" else " ON workflow_steps"
        database.execute(f"DROP TRIGGER workflow_steps_no_update{on_table}")
        yield database.live_bytes()
        for cut in PARTS.values():
            cut(database)
            if entrant.database == "postgres":  # an update moves its row, and the order decides how pages fill
                database.execute("CLUSTER workflow_steps USING workflow_steps_pkey")
            yield database.live_bytes()


def main():
    with ExitStack() as stack:
        rig = Rig(stack)
        for name in "sqlite", "postgres":
            entrant = Entrant("ours", name, None)
            # The first task pays for the schema.
            before, after = list(sizes(rig, entrant, [3])), list(sizes(rig, entrant, [3, CALLS]))
            left = [(full - empty) / 1000 for empty, full in zip(before, after, strict=True)]
            print(f"{name}: {left[0]:.0f} kB")
            for part, was, now in zip(PARTS, left, left[1:], strict=False):
                print(f"  {part:80}{was - now:5.0f} kB{now:5.0f} kB left")


if __name__ == "__main__":
    main()
