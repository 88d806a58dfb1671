"""Our targets, each a ratio of two medians from the same section."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from .results import Results
from .sections import BASELINE_IMPORT
from .setting import CALLERS, DATABASES, NAMES

COMPARISONS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt}


@dataclass(frozen=True)
class Target:
    section: str
    name: str
    ours: float | None
    other: float | None
    comparison: str
    bound: float

    @property
    def ratio(self) -> float | None:
        return None if self.ours is None or self.other is None else self.ours / self.other

    @property
    def verdict(self) -> str:
        if self.ratio is None:
            return "not measured"
        return "met" if COMPARISONS[self.comparison](self.ratio, self.bound) else "**missed**"


def targets(results: Results) -> Iterator[Target]:
    for database in DATABASES.values():
        yield from targets_on(results, database)
    seconds = partial(results.median, "startup", figure="seconds")
    name = f"`workflow --help` against `{BASELINE_IMPORT}`"
    yield Target("startup", name, seconds("workflow --help"), seconds(BASELINE_IMPORT), "at most", 0.5)
    for command in "workflow --help", "workflow list":
        imports = results.median("startup", command, "sdk")
        yield Target("startup", f"Imports of the SDK by `{command}`", imports, 1, "at most", 0)


def targets_on(results: Results, database: str) -> Iterator[Target]:
    ours, bare = f"{NAMES['ours']}, {database}", NAMES["bare"]
    dbos, langgraph, absurd = (f"{NAMES[system]}, {database}" for system in ("dbos", "langgraph", "absurd"))
    median = results.median

    def target(section: str, name: str, own: float | None, other: float | None, rule: str, bound: float) -> Target:
        return Target(section, f"{database}: {name}", own, other, rule, bound)

    rivals = [
        (bare, "at least", 1.0 if database == "SQLite" else 0.9),
        (dbos, "at least", 3),
        (langgraph, "at least", 3),
    ]
    if database == "Postgres":
        rivals += [(absurd, "at least", 1.5), (f"{absurd}, raw JSON", "above", 1)]
    speed = partial(median, "throughput", figure="tasks_per_second", case="fast")
    for rival, rule, bound in rivals:
        name = f"tasks/s against {rival.replace(f', {database}', '')}"
        yield target("throughput", name, speed(ours), speed(rival), rule, bound)

    cpu = partial(median, "throughput", figure="cpu_ms", case="fast")
    yield target("throughput", f"CPU per task against {bare}", cpu(ours), cpu(bare), "at most", 1.25)

    for callers in CALLERS:
        cpu = partial(median, "direct", figure="cpu_ms", case=callers)
        yield target("direct", f"CPU per call from {callers} against DBOS", cpu(ours), cpu(dbos), "at most", 0.5)

    speed = partial(median, "slow-commits", ours, "tasks_per_second")
    yield target("slow-commits", "tasks/s, slow commits against fast", speed("slow"), speed("fast"), "at least", 0.8)

    seconds = partial(median, "duplicates", figure="seconds")
    fastest = min(filter(None, map(seconds, (dbos, langgraph, absurd))), default=None)
    yield target("duplicates", "kill to completion against the fastest peer", seconds(ours), fastest, "at most", 1)

    short, long = (median("storage", ours, figure) for figure in ("short_kb", "long_kb"))
    yield target("storage", "bytes for 10x the calls", long, short, "at most", 11)
    yield target("storage", "bytes against DBOS", long, median("storage", dbos, "long_kb"), "at most", 2)

    speed = partial(median, "large-log", ours, "tasks_per_second")
    yield target("large-log", "tasks/s, large log against empty", speed("full"), speed("empty"), "at least", 0.9)

    seconds = partial(median, "resume", ours, "seconds")
    yield target("resume", "time to resume 10x the tasks", seconds("many"), seconds("few"), "at most", 11)
