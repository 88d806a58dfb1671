"""Times each page over HTTP, and `stats`, on a large log, and prints a Markdown table.

python -m benchmark.measure_ui sqlite|postgres [--steps 1000000]
"""

import statistics

from tests.support.sql import column
from tests.ui.serving import serving
from workflow import Operator

from .measure_audit import large_log, row, timed

RUNS = 5


def median(work, *arguments):
    return f"{statistics.median(timed(work, *arguments) for _ in range(RUNS)) * 1000:.0f} ms"


def measure(url):
    def of_task(name):
        return column(url, f"SELECT max({name}) FROM workflow_steps WHERE task_id = 'refund-1'")[0]

    oldest = column(url, "SELECT id FROM workflow_tasks ORDER BY created_at LIMIT 1 OFFSET 100")[0]
    pages = {
        "Overview": "/",
        "Overview, chart of 30 days": "/?window=30d",
        "Overview, filtered": "/?status=failed&tenant=acme",
        "Overview, near the last page": f"/?older={oldest}",
        "Overview, search for part of an id": "/?q=nothing-has-this",
        "Task": "/tasks/refund-1",
        "Operation": f"/operations/{of_task('operation_id')}",
    }
    with serving(url) as site, Operator(url) as operator:
        for name, path in pages.items():
            row(name, median(site.get, path))
        row("Find by a call's id", median(site.ask, f"/find?q={of_task('call_id')}"))
        row("`stats()`", median(operator.stats))


def main():
    with large_log(__doc__) as url:
        measure(url)


if __name__ == "__main__":
    main()
