"""Makes a large log of ours: a few real tasks, multiplied in SQL, since running them all would take many minutes."""

import time
from collections.abc import Iterator

from workflow.database import tables

from .databases import Database, PostgresDatabase
from .job import IN_FLIGHT
from .rig import Rig, new_jobs
from .setting import Entrant

# These get a suffix in each copy. The originals are random, so the copies spread over the indexes as new rows do.
IDENTIFIERS = {"id", "task_id", "operation_id", "call_id", "response_id", "key"}


def count_steps(database: Database) -> int:
    return int(database.execute(f"SELECT count(*) FROM {tables.steps.name}")[0][0])


def fill_log(rig: Rig, entrant: Entrant, database: Database, steps: int) -> None:
    with rig.client(rig.setting(entrant, database)) as client:
        client.do("run", new_jobs(IN_FLIGHT))
    multiply_rows(database, copies=(steps - 1) // count_steps(database))
    # The copies' ids are not those of their keys, which an agent takes for a changed key until that is accepted.
    database.execute(f"UPDATE {tables.keyed_tools.name} SET accepted_at = {time.time()}")


def copying(first: int, last: int, originals: str = "true") -> Iterator[str]:
    """The statements that make the copies with these numbers. `originals` is a condition on `{task}`, a task's id."""
    for table in tables.tasks, tables.operations, tables.steps:
        names = [column.name for column in table.columns]
        values = [f"{name} || '-' || n" if name in IDENTIFIERS else name for name in names]
        is_original = originals.format(task="id" if table is tables.tasks else "task_id")
        yield f"""
            WITH RECURSIVE numbers (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})
            INSERT INTO {table.name} ({", ".join(names)})
            SELECT {", ".join(values)} FROM numbers CROSS JOIN {table.name} WHERE n <= {last} AND {is_original}"""


def multiply_rows(database: Database, copies: int) -> None:
    for statement in copying(1, copies):
        database.execute(statement)
    if isinstance(database, PostgresDatabase):
        # A log that grew over months has had this upkeep, which would otherwise start during the timing.
        database.execute("VACUUM ANALYZE")
        database.execute("CHECKPOINT")
