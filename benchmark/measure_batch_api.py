"""Measure `--delivery batch` and the queue at full size, against the scripted server. Linux only.

python -m benchmark.measure_batch_api [kills] [memory] [urgent] [--rows N] [--database sqlite|postgres]
"""

import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tests.support.refunds import Refunds, model, records, write_rows
from tests.support.refunds_app import support
from tests.support.waiting import eventually
from workflow import Engine
from workflow.testing.server.checks import Rejection

from .measure_batch import throwaway_shop
from .measuring import parser_for, peak_mb_until_exit

_COMMAND = ("batch", "in.jsonl", "--delivery", "batch", "--output", "out.jsonl")


async def _model(turn):
    """As a coroutine, the script needs no thread for each request."""
    return model(turn)


@contextmanager
def _shop(database: str, rows: int) -> Iterator[Refunds]:
    with throwaway_shop(database) as shop:
        shop.server.script = _model
        write_rows(shop.folder / "in.jsonl", range(rows))
        with Engine([], shop.url):
            pass  # the tables, so that they can be watched from the start
        yield shop


def kills(shop: Refunds, rows: int) -> bool:
    """Twenty kills, each followed by the same command. Eight fall inside a call to the provider."""
    provider, chance = shop.server.batch_api, random.Random(1)

    def counting(query: str) -> Callable[[], int]:
        return lambda: shop.value(f"SELECT count(*) FROM {query}")

    def after(name: str, progress: Callable[[], int], count: int) -> list[tuple]:
        return [(name, progress, target) for target in sorted(chance.sample(range(1, rows * 2 // 3), count))]

    moments = [
        *after("submitted", counting("workflow_tasks"), 2),
        *after("requested", counting("workflow_job_requests"), 3),
        "upload",
        "create, which never arrives",
        "create",
        "retrieve",
        "content",
        *after("collected", counting("workflow_job_requests WHERE result IS NOT NULL"), 1),
        "delete",
        *after("refunded", lambda: shop.ledger.read_bytes().count(b"\n"), 4),
        "create",
        "content",
        *after("completed", counting("workflow_tasks WHERE status = 'completed'"), 2),
    ]
    codes, told = [], []
    for moment in moments:
        process = shop.start(*_COMMAND, REFUND_TIMEOUT="3")
        if isinstance(moment, str):
            _kill_in_call(provider, moment, process)
            told.append(moment)
        else:
            name, progress, target = moment
            target = min(max(target, progress() + 1), rows)
            while process.poll() is None and progress() < target:
                time.sleep(0.05)
            process.kill()
            told.append(f"{progress()} {name}")
        codes.append(process.wait())
    codes.append(shop.start(*_COMMAND).wait())

    orders, refunded = [*map(str, range(rows))], shop.refunded()
    answers = [each["answer"] for each in records(shop.folder / "out.jsonl")] if codes[-1] == 0 else []
    # Told apart by what they say, so that a request sent again under a new id counts too.
    bodies = [line["body"]["input"] for lines in provider.lines.values() for line in lines]
    jobs_of = Counter((items[0]["content"], len(items)) for items in bodies)
    with Engine([], shop.url) as engine:
        breaches = engine.verify()
    print(f"  killed at: {'; '.join(told)}")
    print(f"  {codes.count(-signal.SIGKILL)} kills, then exit {codes[-1]}; {len(breaches)} breaches")
    print(f"  {len(refunded)} refunds, {len(refunded) - len(set(refunded))} repeated; {len(answers)} output records")
    print(f"  {len(jobs_of)} requests in {len(provider.jobs)} jobs, {jobs_of.total() - len(jobs_of)} sent twice")
    print(f"  {len(provider.files)} files left at the provider")
    is_exact = jobs_of.total() == len(jobs_of) == 2 * rows and refunded == sorted(orders) and answers == orders
    return is_exact and codes == [-signal.SIGKILL] * 20 + [0] and not (breaches or provider.files)


def _kill_in_call(provider, moment: str, process) -> None:
    name, _, is_lost = moment.partition(",")
    real = getattr(provider, name)

    def killing(*args):
        delattr(provider, name)
        process.kill()
        if is_lost:
            raise Rejection("Lost on its way.")
        return real(*args)

    setattr(provider, name, killing)


def memory(shop: Refunds, rows: int) -> bool:
    process = shop.start(*_COMMAND)
    peak = peak_mb_until_exit(process, shop.server.generations.clear)
    sizes = [len(lines) for lines in shop.server.batch_api.lines.values()]
    print(f"  exit {process.returncode}; jobs of {sizes}; peak {peak:.0f} MB")
    return process.returncode == 0 and len(shop.refunded()) == rows and peak < 200


def urgent(shop: Refunds, rows: int) -> bool:
    """From a single task's submission to its first request, while a worker is busy with the rows."""
    shop.start("batch", "in.jsonl", "--submit-only").wait()
    shop.start("worker")
    eventually(shop.refunded)
    first_request = "SELECT at FROM workflow_steps WHERE task_id = 'u{}' AND kind = 'request' ORDER BY seq"
    waits = []
    with Engine([support], shop.url) as engine:
        for n in range(10):
            task = engine.submit(support, f"Refund u{n}", id=f"u{n}")
            waits.append(eventually(lambda n=n: shop.column(first_request.format(n)))[0] - task.created_at.timestamp())
        queued = engine.stats().queue_depth
    print(f"  behind {queued} rows, 10 tasks waited {sorted(waits)[5]:.2f} s at the median, {max(waits):.2f} s at most")
    return max(waits) < 1 and queued > rows / 2


def main() -> None:
    measures = {each.__name__: each for each in (kills, memory, urgent)}
    parser = parser_for(__doc__)
    parser.add_argument("measures", nargs="*", default=[*measures], metavar="|".join(measures))
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--database", choices=["sqlite", "postgres"])
    arguments, passed = parser.parse_args(), True
    for name in arguments.measures:
        for database in [arguments.database] if arguments.database else ["sqlite", "postgres"]:
            print(f"{name}, {arguments.rows} rows on {database}:", flush=True)
            with _shop(database, arguments.rows) as shop:
                if not measures[name](shop, arguments.rows):
                    passed = False
                    print(f"  FAILED\n{shop.errors.read_text()[-2000:]}", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
