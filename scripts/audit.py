"""Print a named report as JSON Lines, through the Python interface.

python scripts/audit.py unsettled --db sqlite:///workflow.db
"""

import argparse
import json
import sys
from datetime import datetime

from workflow import Operator, WorkflowError

parser = argparse.ArgumentParser(description="Print a named audit report as JSON Lines.")
parser.add_argument("name", nargs="?", default="unsettled", help="`workflow audit` lists the names")
parser.add_argument("--db", help="the log's URL (default: WORKFLOW_DATABASE_URL)")
parser.add_argument("--verify", action="store_true", help="also check the log, and exit 1 on a breach")
for option in ("--since", "--until"):
    parser.add_argument(option, type=datetime.fromisoformat, metavar="TIME")
for option in ("--agent", "--tenant", "--tool"):
    parser.add_argument(option)
filters = vars(parser.parse_args())
name, database, verify = (filters.pop(key) for key in ("name", "db", "verify"))

try:
    with Operator(database) as operator:
        for row in operator.audit(name, **filters):
            print(json.dumps(row))
        breaches = operator.verify() if verify else []
except WorkflowError as error:
    parser.exit(2, f"Error: {error}\n")
for breach in breaches:
    print(breach, file=sys.stderr)
sys.exit(bool(breaches))
