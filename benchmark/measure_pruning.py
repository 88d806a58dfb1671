"""Runs and prunes rounds of tasks, and prints how much the log grows for each task and operation that is kept.

    python -m benchmark.measure_pruning sqlite|postgres [--rounds 8] [--tasks 500]

Each task has a generated id and makes one refund. The first half of the rounds bring the log to a steady state.
"""

import psycopg

from tests.support.rig import Rig, turns
from workflow import tool
from workflow.database.tables import metadata
from workflow.testing import call

from .measuring import parser_with_database, throwaway_database


@tool(key="order")
def refund(order: str) -> dict:
    """Refund an order."""
    return {"receipt": f"receipt-{order}"}


def size_of(rig):
    if rig.url.startswith("sqlite"):
        return rig.value("PRAGMA page_count") * rig.value("PRAGMA page_size")
    with psycopg.connect(rig.url, autocommit=True) as connection:
        connection.execute("VACUUM")  # as autovacuum would have
    return sum(rig.value("SELECT pg_total_relation_size(:name)", name=name) for name in metadata.tables)


def main():
    parser = parser_with_database(__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--tasks", type=int, default=500)
    arguments = parser.parse_args()
    with throwaway_database(arguments.database) as url, Rig(url) as rig:
        engine, sizes = rig.engine(refund), []
        for number in range(arguments.rounds):
            for order in range(arguments.tasks):
                engine.submit("clerk", turns(call("refund", order=f"{number}-{order}")))
            engine.resume()
            rig.clock.advance(1)
            if len(engine.prune(older_than=0)) != arguments.tasks or rig.value("SELECT count(*) FROM workflow_steps"):
                raise SystemExit("Not every task was pruned.")
            sizes.append(size_of(rig))
            print(f"Round {number + 1}: {sizes[-1]:,} bytes", flush=True)
        steady = sizes[len(sizes) // 2 - 1 :]
        growth = (steady[-1] - steady[0]) / ((len(steady) - 1) * arguments.tasks)
        print(f"{growth:.0f} bytes for a task with its operation, or {growth / 2:.0f} for each")


if __name__ == "__main__":
    main()
