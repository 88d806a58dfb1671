"""The results as Markdown tables."""

import statistics
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from .model_server import SLOW_SECONDS
from .results import Results
from .rig import SYNC_DELAY_MS
from .sections import LARGE_RESULT_CASES, LARGE_RESULT_MB, LARGE_RESULTS, LONG_CALLS, PROCEDURE_STEPS, SHORT_CALLS
from .setting import ENTRANTS
from .targets import Figure, Target, targets

# Rounds that differ by more than this were too short, or the machine too busy, for their median to be trusted.
STEADY_RANGE = 1.3

LEGEND = (
    "Medians, with ranges in brackets. A target's range is its highest round over its lowest, on the side where that "
    "is wider. By CPU is the other's CPU per task over ours: like tasks/s, higher is better."
)

# For each section, its title and its columns: heading, figure, case and decimal places.
TABLES: dict[str, tuple[str, list[tuple[str, str, str, int]]]] = {
    "throughput": (
        "Throughput",
        [
            ("Tasks/s", "tasks_per_second", "fast", 0),
            ("Client CPU per task, ms", "cpu_ms", "fast", 1),
            ("Commits per task", "commits", "fast", 1),
        ],
    ),
    "slow-commits": (
        f"With {SYNC_DELAY_MS} ms added to each sync",
        [
            ("Tasks/s", "tasks_per_second", "slow", 0),
            ("Commits per task", "commits", "slow", 1),
            ("Tasks/s without the delay", "tasks_per_second", "fast", 0),
        ],
    ),
    "batch": (
        "A batch from a file to a file, without start-up",
        [
            ("CPU per row, ms", "cpu_ms", "fast", 1),
            ("Rows/s", "rows_per_second", "fast", 0),
            (f"With a model that takes {SLOW_SECONDS:g} s: CPU per row, ms", "cpu_ms", "slow", 1),
            ("Rows/s", "rows_per_second", "slow", 0),
        ],
    ),
    "long-task": (
        "Client CPU for a turn of a long task",
        [
            ("Turn", "turn", "early", 0),
            ("CPU, ms", "cpu_ms", "early", 2),
            ("Turn", "turn", "late", 0),
            ("CPU, ms", "cpu_ms", "late", 2),
        ],
    ),
    "large-results": (
        f"One task with {LARGE_RESULTS} results of {LARGE_RESULT_MB} MB",
        [(f"Peak MB, results {case}", "peak_mb", case, 0) for case in LARGE_RESULT_CASES],
    ),
    "wake": ("Submit to start on an idle worker", [("Median, ms", "ms", "", 1), ("Slowest, ms", "most_ms", "", 1)]),
    "duplicates": (
        "Times that one refund is made",
        [
            ("After SIGKILL inside the tool", "after_kill", "", 0),
            ("After a repeat under a new call_id", "after_repeat", "", 0),
            ("Kill to completion, s", "seconds", "", 2),
        ],
    ),
    "storage": (
        "Stored for one task with 1 kB results",
        [(f"{SHORT_CALLS} calls, kB", "short_kb", "", 0), (f"{LONG_CALLS} calls, kB", "long_kb", "", 0)],
    ),
    "large-log": (
        "With a large log",
        [
            ("Steps stored", "steps", "full", 0),
            ("Tasks/s", "tasks_per_second", "full", 0),
            ("Tasks/s with an empty log", "tasks_per_second", "empty", 0),
        ],
    ),
    "resume": (
        "Resuming a killed batch",
        [
            ("Tasks", "tasks", "few", 0),
            ("Seconds", "seconds", "few", 1),
            ("Tasks", "tasks", "many", 0),
            ("Seconds", "seconds", "many", 1),
        ],
    ),
    "sizing": (
        "What a task costs Postgres",
        [("Server CPU, ms", "cpu_ms", "", 1), ("WAL, kB", "wal_kb", "", 0), ("Stored, kB", "kb", "", 0)],
    ),
    "direct": (
        "A wrapped call, and a DBOS workflow with one step",
        [
            ("From tasks: CPU, ms", "cpu_ms", "tasks", 1),
            ("Calls/s", "calls_per_second", "tasks", 0),
            ("From threads: CPU, ms", "cpu_ms", "threads", 1),
            ("Calls/s", "calls_per_second", "threads", 0),
        ],
    ),
    "procedure": (
        "A procedure of three side effects, with each system in its fastest setting",
        [
            ("Way", "way", "best", 0),
            ("In flight", "in_flight", "best", 0),
            ("Procedures/s", "tasks_per_second", "best", 0),
            ("CPU, ms", "cpu_ms", "best", 1),
            ("Event loop", "loop_ms", "best", 1),
            ("Other threads", "threads_ms", "best", 1),
            ("Server", "server_ms", "best", 1),
            ("Commits", "commits", "best", 1),
        ],
    ),
    "long-procedure": (
        "One step of a procedure that runs alone",
        [
            (f"{steps:,} steps: {heading}, ms", figure, case, 1)
            for heading, figure in (("elapsed", "ms"), ("CPU", "cpu_ms"))
            for case, steps in PROCEDURE_STEPS.items()
        ],
    ),
    "startup": ("Start-up", [("Seconds", "seconds", "", 2), ("Imports of the SDK", "sdk", "", 0)]),
}


def spread(samples: list[Any], places: int) -> str:
    if all(isinstance(each, str) for each in samples):
        return ", ".join(dict.fromkeys(samples))
    middle, low, high = (f"{pick(samples):,.{places}f}" for pick in (statistics.median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)], *rows]
    return f"## {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def section_table(results: Results, section: str) -> str:
    title, columns = TABLES[section]
    place = {entrant.label: number for number, entrant in enumerate(ENTRANTS)}
    names = sorted({row["entrant"] for row in results.rows(section)}, key=lambda name: (place.get(name, 0), name))
    rows = [
        [name, *(spread(results.samples(section, name, figure, case), places) for _, figure, case, places in columns)]
        for name in names
    ]
    return table(title, ["", *(heading for heading, *_ in columns)], rows)


def verdict(target: Target) -> list[str]:
    (figure, its_range), bound = cells(target.figure), f"{target.comparison} {target.bound:g}"
    return [target.name, figure, bound, target.verdict, its_range, *cells(target.by_cpu)]


def cells(figure: Figure | None) -> tuple[str, str]:
    if figure is None or figure.value is None:
        return "", ""
    if (wide := figure.range) is None:
        return f"{figure.value:.2f}", ""
    return f"{figure.value:.2f}", f"{wide:.2f}x" + (f", **over {STEADY_RANGE}x**" if wide > STEADY_RANGE else "")


def markdown(results: Results, sections: Collection[str]) -> str:
    measured = [section for section in TABLES if section in sections and results.rows(section)]
    verdicts = [verdict(target) for target in targets(results) if target.section in sections]
    setups = {
        f"{run['machine']}; {', '.join(' '.join(pair) for pair in run['versions'].items())}."
        for run in (results.sections[section] for section in measured)
    }
    parts = [section_table(results, section) for section in measured]
    parts += [table("Targets", ["", "Figure", "Target", "Result", "Range", "By CPU", "Its range"], verdicts), LEGEND]
    return "\n\n".join(parts + sorted(setups)) + "\n"
