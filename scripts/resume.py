"""Carry on an app's unfinished tasks, as `workflow resume` does.

    python scripts/resume.py APP [ID...]

The log is the one at WORKFLOW_DATABASE_URL, or ./workflow.db.
"""

import argparse
import json
import sys

from workflow import Engine, Status, WorkflowError, load_app


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("app", help="a Python file or a module's name")
    parser.add_argument("ids", nargs="*", help="by default, every unfinished task that no live worker holds")
    parser.add_argument("--db", metavar="URL")
    arguments = parser.parse_args()

    statuses = set()
    try:
        with Engine(load_app(arguments.app), arguments.db, masked=True, set_up=False) as engine:
            for task in engine.resuming(arguments.ids or None):
                print(json.dumps(task.to_json()))
                statuses.add(task.status)
    except WorkflowError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    if statuses & {Status.FAILED, Status.CANCELLED}:
        return 1
    return 3 if engine.last_stop or statuses - {Status.COMPLETED} else 0


if __name__ == "__main__":
    sys.exit(main())
