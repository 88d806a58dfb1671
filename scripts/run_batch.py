"""Run a file of rows from Python. Run it again after any failure: no row runs twice.

python scripts/run_batch.py APP FILE [--output FILE] [--db URL]
"""

import argparse
import signal
import sys

from workflow import Engine, Status, WorkflowError, load_app
from workflow.common.defaults import DEFAULT_CONCURRENCY


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("app", help="a file or module with an agent")
    parser.add_argument("file", help="CSV, TSV, xlsx, JSON, JSON Lines or Parquet")
    parser.add_argument("--agent", help="which agent, where there are several")
    parser.add_argument("--output", help="a .xlsx, .csv or .jsonl file for the results")
    parser.add_argument("--template", help='such as "Refund {order_id}"')
    parser.add_argument("--id-column")
    parser.add_argument("--prefix", default="")
    parser.add_argument("--continue", dest="continue_", action="store_true")
    parser.add_argument("--concurrency", type=int, default=DEFAULT_CONCURRENCY)
    parser.add_argument("--db", help="the log's URL (default: WORKFLOW_DATABASE_URL)")
    options = vars(parser.parse_args())

    try:
        agents, name = load_app(options.pop("app")), options.pop("agent")
        if name is None and len(agents) > 1:
            parser.error(f"choose one with --agent: {', '.join(agent.name for agent in agents)}")
        with Engine(agents, options.pop("db")) as engine:
            # An orderly stop still writes the output.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: engine.stop())
            summary = engine.batch(name or agents[0], options.pop("file"), **options)
    except WorkflowError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2

    for status, count in summary.counts.items():
        print(f"{status}: {count}")
    if summary.stop:
        print(summary.stop.message, file=sys.stderr)
    if summary.counts[Status.FAILED] or summary.counts[Status.CANCELLED]:
        return 1
    return 3 if summary.unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
