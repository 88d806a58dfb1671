"""Times each page of the desk over HTTP, on a month of a shop's work, and prints a Markdown table.

    python -m benchmark.measure_ui sqlite|postgres [--tasks 100000] [--log URL] [--only WORD]

Each figure is the median of 5 requests, in milliseconds. The third viewer's tenant has over half of the tasks.
"""

import statistics
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from tests.support.sql import column
from tests.ui.serving import anything, serving

from . import shop_log
from .measuring import parser_with_database, throwaway_database

RUNS = 5
TARGET_MS = 300
VIEWERS = {
    "Plain": {},
    "`may`": {"may": anything},
    "`may` and `scope`": {"may": anything, "scope": lambda user: {"tenant": "acme"}},
}


def pages(url):
    """The address of each page, by its name. Every viewer can open them all."""

    def first(name, condition, skipped=0):
        joined = "workflow_tasks t JOIN workflow_steps s ON s.task_id = t.id"
        order = f"ORDER BY t.created_at LIMIT 1 OFFSET {skipped}"
        return column(url, f"SELECT {name} FROM {joined} WHERE t.tenant = 'acme' AND {condition} {order}")[0]

    is_refund = "s.kind = 'tool_planned' AND s.name = 'refund' AND t.status = 'completed'"
    task, operation, call, key = (
        first(f"s.{name}", is_refund) for name in ("task_id", "operation_id", "call_id", "content")
    )
    order, month = key.strip('"'), (datetime.now(UTC) - timedelta(days=shop_log.DAYS)).date()
    blocked = first("t.id", is_blocked := "t.status = 'blocked'")
    batch, thread = shop_log.LARGE_BATCH, shop_log.LONG_THREAD
    return {
        "Overview": "/",
        "Overview, chart of 30 days": "/?window=30d",
        "Overview, near the last page": f"/?older={first('t.id', 's.seq = 1', 100)}",
        "List by status": "/?status=failed",
        "List by agent": "/?agent=tracker",
        "List by tenant": "/?tenant=acme",
        "List by batch": f"/?batch={batch}",
        "List of a batch's failed rows": f"/?batch={batch}&rows=1&status=failed",
        "List by thread": f"/?thread={thread}",
        "List by code": "/?code=DECLINED",
        "List by a tool's error": f"/?tool=refund&code=DECLINED&since={month}",
        "List of unknown outcomes": "/?having=unknown",
        "List of work left undone": "/?having=effects_failed",
        "List of tool errors": "/?having=tool_errors",
        "List of undone effects": "/?having=undone",
        "Search by an order's number": f"/find?q={order}",
        "Search by a number that no task has": "/find?q=5550123",
        "Search by a call's id": f"/find?q={call}",
        "Search by a name that a tenth of the tasks have": f"/find?q={quote('müller')}",
        "Search by a word that no task has": "/find?q=nothing",
        "Inbox": "/inbox",
        "Inbox, far back": "/inbox?after=500",
        "Task": f"/tasks/{task}",
        "Task that needs a person": f"/tasks/{blocked}",
        "Decision": f"/decide?task={blocked}&seq={first('t.last_seq', is_blocked)}",
        "Task at the end of a long thread": f"/tasks/{thread}-{shop_log.THREAD_MESSAGES - 1}",
        "Thread": f"/thread?name={thread}&tenant=acme",
        "Operation": f"/operations/{operation}",
        "Batches": "/batches",
        "The largest batch": f"/batch?name={batch}",
        "Cost, 7 days": "/costs",
        "Cost, 30 days": f"/costs?since={month}",
        "Tools, 7 days": "/tools",
        "Tools, 30 days": f"/tools?since={month}",
        "Caps": "/caps",
        "Metrics": "/metrics",
    }


def milliseconds(site, path):
    """Until the page is there, as a browser that follows a redirect would have it."""
    began = time.perf_counter()
    reply = site.ask(path)
    reply = site.ask(reply.headers["Location"]) if reply.status == 303 else reply
    if reply.status != 200:
        raise SystemExit(f"{path} gave {reply.status}.")
    return (time.perf_counter() - began) * 1000


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def measure(url, only):
    tasks, steps = shop_log.size(url)
    row(f"{tasks:,} tasks, {steps:,} steps", *VIEWERS)
    row(*["---"] * (1 + len(VIEWERS)))
    with ExitStack() as stack:
        sites = [stack.enter_context(serving(url, **access)) for access in VIEWERS.values()]
        for name, path in pages(url).items():
            if only.lower() in name.lower():
                medians = [statistics.median(milliseconds(site, path) for _ in range(RUNS)) for site in sites]
                row(name, *(f"{each:.0f}" if each < TARGET_MS else f"**{each:.0f}**" for each in medians))


def main():
    parser = parser_with_database(__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--log", help="the URL of a log to keep between runs; it is filled if it is new")
    parser.add_argument("--only", default="", help="time only the pages with this in their name")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        url = arguments.log or stack.enter_context(throwaway_database(arguments.database))
        shop_log.fill(url, arguments.tasks)
        measure(url, arguments.only)


if __name__ == "__main__":
    main()
