"""Measure `workflow batch` at full size, against a scripted model. Linux only; Postgres is a throwaway with fsync on.

python -m benchmark.measure_batch [kills] [scale] [waiting] [formats] [--database sqlite|postgres]
"""

import gzip
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.support.refunds import Refunds, kill_batch_repeatedly, records, write_rows
from tests.support.sql import column

from .measuring import POLL_SECONDS, parser_for, peak_mb, peak_mb_until_exit, throwaway_database

Shops = Callable[[], AbstractContextManager[Refunds]]

_AGAIN = ("--ignore-column", "age", "--continue")
_FORMATS = [
    ("in.json.gz", "--submit-only", "--output", "out.xlsx"),
    ("in.parquet", *_AGAIN, "--submit-only", "--output", "out.csv"),
    ("in.xlsx", *_AGAIN, "--dry-run"),
]
_CONNECTIONS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


class Cost(NamedTuple):
    peak_mb: float
    cpu_seconds: float
    seconds: float


def kills(shops: Shops, rows: int) -> bool:
    """Twenty kills, each followed by the same command."""
    with shops() as shop:
        runs = list(kill_batch_repeatedly(shop, rows, kills=20, seed=1))
        orders, refunded = [f"{n:07}" for n in range(rows)], shop.refunded()
        answers = [each["answer"] for each in records(shop.folder / "out.jsonl")]
        reconciled = column(shop.url, "SELECT count(*) FROM workflow_audit_steps WHERE kind = 'reconciled'")[0]
    codes = [code for code, _, _ in runs]
    print("  each run ended at (submitted/refunded):", *(f"{submitted}/{done}" for _, submitted, done in runs))
    print(f"  {codes.count(-signal.SIGKILL)} kills, then exit {codes[-1]}; the reconciler was asked {reconciled} times")
    print(f"  {len(refunded)} refunds, {len(refunded) - len(set(refunded))} repeated; {len(answers)} output records")
    return codes == [-signal.SIGKILL] * 20 + [0] and refunded == answers == orders


def scale(shops: Shops, rows: int) -> bool:
    """Memory and time, for `rows` and for ten times as many. The cost of a one-row run is taken off the times."""
    start, peaks, per_row = _cost(shops, 1), [], []
    for count in (rows, 10 * rows):
        cost = _cost(shops, count)
        peaks.append(cost.peak_mb)
        per_row.append(1000 * (cost.cpu_seconds - start.cpu_seconds) / count)
        elapsed = 1000 * (cost.seconds - start.seconds) / count
        print(
            f"  {count} rows: peak {cost.peak_mb:.0f} MB; a row took {per_row[-1]:.2f} ms CPU, {elapsed:.2f} ms elapsed"
        )
    print(f"  ratios: memory {peaks[1] / peaks[0]:.2f}, CPU time {per_row[1] / per_row[0]:.2f}")
    return peaks[1] <= 1.5 * peaks[0] and peaks[1] < 250 and per_row[1] <= 1.2 * per_row[0]


def waiting(shops: Shops, rows: int) -> bool:
    """The model holds every request until a tenth of `rows` are waiting. Connections are sampled to the end."""
    tasks, most = rows // 10, 0
    with shops() as shop:
        hold = shop.server.hold(tasks)
        process = shop.start("batch", write_rows(shop.folder / "in.jsonl", range(tasks)), "--concurrency", tasks)
        began, peak = time.monotonic(), 0.0
        while process.poll() is None:
            most, peak = max(most, _connections(shop, process.pid)), max(peak, peak_mb(process.pid))
            if hold.arrived.is_set() or time.monotonic() - began > 300:
                hold.release()
            time.sleep(POLL_SECONDS)
    held = len(hold.response_ids)
    print(f"  {held} requests held at once; at most {most} database connections; peak {peak:.0f} MB")
    return process.returncode == 0 and held == tasks and 0 < most <= 10


def formats(shops: Shops, rows: int) -> bool:
    """Memory for reading, comparing and writing `rows` and ten times as many. They are stored, and none is run.

    They have no ids, and a column that changes from each file to the next. So each later file is compared with every
    task of the first.
    """
    peaks: dict[str, list[float]] = {}
    for count in (rows, 10 * rows):
        with shops() as shop:
            for night, (source, *options) in enumerate(_FORMATS):
                _write(shop.folder / source, [{"input": f"Refund {n}", "age": f"{n + night}"} for n in range(count)])
                process = shop.start("batch", source, *options)
                peak = peak_mb_until_exit(process)
                if process.returncode or shop.value("SELECT count(*) FROM workflow_tasks") != count:
                    sys.exit(f"The batch went wrong:\n{shop.errors.read_text()[-2000:]}")
                peaks.setdefault(" ".join([source, *options]), []).append(peak)
    for command, (few, many) in peaks.items():
        print(f"  {command}: peak {few:.0f} and {many:.0f} MB")
    return all(many <= 1.5 * few and many < 200 for few, many in peaks.values())


def _write(path: Path, rows: list[dict[str, str]]) -> None:
    import pandas

    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(json.dumps(rows).encode()))
    elif path.suffix == ".parquet":
        pandas.DataFrame(rows).to_parquet(path)
    else:
        pandas.DataFrame(rows).to_excel(path, index=False)


def _cost(shops: Shops, rows: int) -> Cost:
    with shops() as shop:
        path, server = write_rows(shop.folder / "in.jsonl", range(rows)), shop.server

        def forget_requests() -> None:
            for kept in (server.requests, server.http_requests, server.generations):
                kept.clear()

        before = os.times()
        process = shop.start("batch", path, "--output", "out.jsonl")
        peak = peak_mb_until_exit(process, forget_requests)
        after = os.times()
        if process.returncode or shop.refunded() != sorted(map(str, range(rows))):
            sys.exit(f"The batch went wrong:\n{shop.errors.read_text()[-2000:]}")
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(peak, cpu, after.elapsed - before.elapsed)


def _connections(shop: Refunds, pid: int) -> int:
    if shop.url.startswith("postgres"):
        return column(shop.url, _CONNECTIONS)[0]
    try:
        return sum(os.readlink(link).endswith("/workflow.db") for link in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:  # a descriptor closed while they were being listed
        return 0


@contextmanager
def throwaway_shop(database: str) -> Iterator[Refunds]:
    """The tests' refund app, on an empty database that syncs its commits."""
    with (
        throwaway_database(database, fsync=True) as url,
        tempfile.TemporaryDirectory() as folder,
        Refunds(url, folder) as shop,
    ):
        yield shop


def main() -> int:
    known = {measure.__name__: measure for measure in (kills, scale, waiting, formats)}
    parser = parser_for(__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument("--database", choices=["sqlite", "postgres"], help="default: both")
    parser.add_argument("--rows", type=int, default=10_000)
    options, missed = parser.parse_args(), False
    if unknown := set(options.measures) - known.keys():
        parser.error(f"there is no measure {min(unknown)}")
    for database in [options.database] if options.database else ["sqlite", "postgres"]:
        for name in options.measures or known:
            print(f"{name}, {database}:", flush=True)
            met = known[name](partial(throwaway_shop, database), options.rows)
            print("  target met" if met else "  TARGET MISSED", flush=True)
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
