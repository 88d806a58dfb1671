"""The measurements. Each section yields one row per sample; rounds interleave the systems, so drift hits all alike."""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

from tests.support.waiting import eventually

from .batches import output_of, time_batch, write_rows
from .databases import Database
from .fill import count_steps, fill_log
from .job import ANSWER, IN_FLIGHT, Job
from .measuring import peak_mb
from .rig import (
    WORKFLOW,
    BenchmarkError,
    Client,
    Rig,
    effects,
    in_fresh_process,
    new_jobs,
    require_each_effect_once,
    standing_worker,
)
from .setting import CALLERS, WAYS, Entrant

Row = dict[str, Any]
T = TypeVar("T")

# Enough to fill the peers' connection pools and every lazy cache.
WARM_UP_TASKS = 20
# A timed run draws on a list of jobs this long for each second; no system here comes near it.
JOBS_PER_SECOND = 2000
# For what is slow to measure and varies little: kills, and the peers on a slow disk.
FEW_ROUNDS = 3
SHORT_CALLS, LONG_CALLS = 20, 200
SIZING_TASKS = 500
# For each model: the rows of a batch, and how many of them are in flight.
BATCHES = {"fast": (500, IN_FLIGHT), "slow": (1000, 1000)}
# A round of them takes over a minute.
BATCH_ROUNDS = 2
LARGE_RESULTS, LARGE_RESULT_MB = 8, 9
LARGE_RESULT_CASES = ("in one turn", "one a turn")
WAKES_PER_ROUND = 9
# Longer than a worker's pause between polls, so that a submission may come at any point of one.
MOST_IDLE_SECONDS = 0.6
# Each setting of a procedure is tried for this share of a round's time.
TRIAL_SHARE = 1 / 3
# A short trial can flatter a setting, so this many of each system's go on to the rounds.
FINALISTS = 2
PROCEDURE_STEPS = {"short": 100, "long": 1000}
BASELINE_IMPORT = "import openai, sqlalchemy"


@dataclass(frozen=True)
class Plan:
    entrants: list[Entrant]
    forms: Sequence[str]
    rounds: int
    seconds: float
    tasks: int | None
    stored_steps: int
    resume_tasks: int
    turns: int

    @property
    def ours(self) -> list[Entrant]:
        return [entrant for entrant in self.entrants if entrant.system == "ours"]

    def durable(self, form: str) -> list[Entrant]:
        return [entrant for entrant in self.entrants if entrant.database and entrant.form in (form, None)]


def interleave(cases: Sequence[T], rounds: int) -> Iterator[T]:
    for number in range(rounds):
        yield from random.Random(number).sample(cases, len(cases))


def sample(entrant: Entrant, case: str, **figures: float) -> Row:
    return {"entrant": entrant.label, "case": case, **figures}


def time_tasks(rig: Rig, plan: Plan, entrant: Entrant, database: Database, *, slow: bool = False) -> dict[str, float]:
    setting = rig.setting(entrant, database)
    warm_up = new_jobs(WARM_UP_TASKS, calls=1)
    jobs = new_jobs(plan.tasks or int(plan.seconds * JOBS_PER_SECOND) + IN_FLIGHT)
    with rig.client(setting) as client:
        client.do("run", warm_up)
        mark = database.mark() if entrant.database else 0
        with rig.slow_disk() if slow else nullcontext():
            run = client.do("run", jobs, None if plan.tasks else plan.seconds)
        commits = database.commits_since(mark) if entrant.database else 0
    tasks = int(run["tasks"])
    require_each_effect_once(setting, warm_up + jobs[:tasks])
    return {
        "tasks": tasks,
        "tasks_per_second": tasks / run["seconds"],
        "cpu_ms": 1000 * run["cpu_seconds"] / tasks,
        "commits": commits / tasks,
    }


def throughput(rig: Rig, plan: Plan) -> Iterator[Row]:
    cases = [(entrant, "fast") for entrant in plan.entrants if entrant.form in (*plan.forms, None)]
    yield from time_cases(rig, plan, interleave(cases, plan.rounds))


def slow_commits(rig: Rig, plan: Plan) -> Iterator[Row]:
    # Ours runs without the delay as well, so that its ratio comes from the same rounds.
    ours = [(entrant, case) for entrant in plan.ours for case in ("slow", "fast")]
    peers = [(entrant, "slow") for entrant in plan.durable("create") if entrant.system != "ours"]
    shared_rounds = min(plan.rounds, FEW_ROUNDS)
    yield from time_cases(rig, plan, interleave(ours + peers, shared_rounds))
    yield from time_cases(rig, plan, interleave(ours, plan.rounds - shared_rounds))


def time_cases(rig: Rig, plan: Plan, cases: Iterable[tuple[Entrant, str]]) -> Iterator[Row]:
    for entrant, case in cases:
        with rig.database(entrant) as database:
            yield sample(entrant, case, **time_tasks(rig, plan, entrant, database, slow=case == "slow"))


def batch(rig: Rig, plan: Plan) -> Iterator[Row]:
    """`workflow batch` beside the bare `responses.create` loop, each from a file to a file. Imports are in neither."""
    entrants = [each for each in plan.entrants if each in plan.ours or (each.system, each.form) == ("bare", "create")]
    cases = [(entrant, model) for entrant in entrants for model in BATCHES]
    for entrant, model in interleave(cases, min(plan.rounds, BATCH_ROUNDS)):
        count, in_flight = BATCHES[model]
        warm_up, jobs = new_jobs(WARM_UP_TASKS, calls=1), new_jobs(plan.tasks or count)
        first, rows = (write_rows(rig.folder / f"{each[0].id}.jsonl", each) for each in (warm_up, jobs))
        with rig.database(entrant) as database:
            setting = rig.setting(entrant, database)
            run = in_fresh_process(time_batch, setting, rig.model_urls[model], first, rows, in_flight)
        require_each_effect_once(setting, warm_up + jobs)
        records = map(json.loads, output_of(rows).read_text().splitlines())
        if sorted((each["id"], each["answer"]) for each in records) != sorted((job.id, ANSWER) for job in jobs):
            raise BenchmarkError(f"{entrant.label} did not write the right answer for each row.")
        cpu_ms = 1000 * run["cpu_seconds"] / len(jobs)
        yield sample(entrant, model, rows=len(jobs), rows_per_second=len(jobs) / run["seconds"], cpu_ms=cpu_ms)


def long_task(rig: Rig, plan: Plan) -> Iterator[Row]:
    """The client's CPU for a turn of one long task, averaged over a twentieth of the task around it. One round."""
    reach = plan.turns // 40
    for entrant in plan.ours:
        jobs = new_jobs(1, calls=plan.turns + reach)
        with rig.database(entrant) as database:
            setting = rig.setting(entrant, database, max_turns=jobs[0].calls + 1, time_refunds=True)
            with rig.client(setting) as client:
                cpu = [0.0, *client.do("run", jobs)["cpu_at_refunds"]]
        require_each_effect_once(setting, jobs)
        for case, turn in ("early", plan.turns // 10), ("late", plan.turns):
            yield sample(entrant, case, turn=turn, cpu_ms=1000 * (cpu[turn + reach] - cpu[turn - reach]) / (2 * reach))


def large_results(rig: Rig, plan: Plan) -> Iterator[Row]:
    """Peak resident memory of a new process that runs one task with large results. One round."""
    for entrant, case in product(plan.ours, LARGE_RESULT_CASES):
        jobs = new_jobs(1, calls=LARGE_RESULTS, at_once=case == "in one turn")
        with rig.database(entrant) as database:
            setting = rig.setting(entrant, database, result_bytes=LARGE_RESULT_MB * 1_000_000)
            with rig.client(setting, cold=True) as client:
                client.do("run", jobs)
                peak = peak_mb(client.process.pid)
        require_each_effect_once(setting, jobs)
        yield sample(entrant, case, peak_mb=peak)


def wake(rig: Rig, plan: Plan) -> Iterator[Row]:
    """From the call of `submit` in one process to the first step that an idle worker takes. A round gives a median."""
    pauses = random.Random(0)
    for entrant in interleave(plan.ours, min(plan.rounds, FEW_ROUNDS)):
        # The first is not timed: the worker may still be starting.
        jobs = new_jobs(1 + WAKES_PER_ROUND, calls=1)
        with rig.database(entrant) as database:
            setting = rig.setting(entrant, database)
            with standing_worker(setting), rig.client(setting) as client:
                took = [time_wake(client, database, job, pauses.uniform(0.1, MOST_IDLE_SECONDS)) for job in jobs][1:]
        require_each_effect_once(setting, jobs)
        yield sample(entrant, "", ms=1000 * statistics.median(took), most_ms=1000 * max(took))


def time_wake(client: Client, database: Database, job: Job, idle_seconds: float) -> float:
    time.sleep(idle_seconds)
    began_at = client.do("submit", [job])["began_at"]
    time.sleep(0.1)  # so that our own queries do not compete with the worker
    steps = f"FROM workflow_steps WHERE task_id = '{job.id}'"
    eventually(lambda: database.execute(f"SELECT 1 {steps} AND kind = 'completed'"))
    return float(database.execute(f"SELECT min(at) {steps} AND kind <> 'submitted'")[0][0] - began_at)


def duplicates(rig: Rig, plan: Plan) -> Iterator[Row]:
    """How often a task's first refund happens: after a kill just past it, and when the model asks for it twice."""
    for entrant in interleave(plan.durable("create"), min(plan.rounds, FEW_ROUNDS)):
        (killed,), (repeated,) = new_jobs(1), new_jobs(1, repeat=True)
        with rig.database(entrant) as database:
            setting = rig.setting(entrant, database)
            with rig.client(replace(setting, kill_inside=1)) as client:
                client.die_during("run", [killed])
            started = time.perf_counter()
            with rig.client(setting, cold=True) as client:
                recovered = client.do("recover", [killed])
                seconds = time.perf_counter() - started
                client.do("run", [repeated])
        found = effects(setting)
        if recovered["tasks"] != 1 or any(found[item] != 1 for item in killed.items[1:] + repeated.items[1:]):
            raise BenchmarkError(f"{entrant.label} did not carry its tasks on correctly: {found}")
        after_kill, after_repeat = found[killed.items[0]], found[repeated.items[0]]
        yield sample(entrant, "", after_kill=after_kill, after_repeat=after_repeat, seconds=seconds)


def storage(rig: Rig, plan: Plan) -> Iterator[Row]:
    """Growth of tables and indexes, compacted. The peers post raw JSON, which stores the same and takes less time."""
    for entrant in plan.durable("raw"):
        with rig.database(entrant) as database:
            setting = rig.setting(entrant, database, result_bytes=1000, max_turns=LONG_CALLS + 1)
            done, sizes = [], []
            # The first task pays for the schema. Ten short tasks are averaged, since files grow by whole pages.
            for count, calls in (1, 3), (LONG_CALLS // SHORT_CALLS, SHORT_CALLS), (1, LONG_CALLS):
                jobs = new_jobs(count, calls=calls)
                with rig.client(setting) as client:
                    client.do("run", jobs)
                done += jobs
                sizes.append(database.live_bytes())
        require_each_effect_once(setting, done)
        short, long = (sizes[1] - sizes[0]) * SHORT_CALLS / LONG_CALLS, sizes[2] - sizes[1]
        yield sample(replace(entrant, form=None), "", short_kb=short / 1000, long_kb=long / 1000)


def large_log(rig: Rig, plan: Plan) -> Iterator[Row]:
    for entrant in plan.ours:
        with rig.database(entrant) as full:
            fill_log(rig, entrant, full, plan.stored_steps)
            steps = count_steps(full)
            if steps < plan.stored_steps:
                raise BenchmarkError(f"The log holds {steps} steps, not {plan.stored_steps}.")
            for case in interleave(["empty", "full"], plan.rounds):
                with nullcontext(full) if case == "full" else rig.database(entrant) as database:
                    figures = time_tasks(rig, plan, entrant, database)
                yield sample(entrant, case, steps=steps if case == "full" else 0, **figures)


def resume(rig: Rig, plan: Plan) -> Iterator[Row]:
    """A batch of one-refund tasks is killed with every slot inside the tool and the rest queued. One round."""
    for entrant in plan.ours:
        for case, count in ("few", plan.resume_tasks // 10), ("many", plan.resume_tasks):
            jobs = new_jobs(count, calls=1)
            with rig.database(entrant) as database:
                setting = rig.setting(entrant, database)
                with rig.client(replace(setting, kill_inside=min(count, IN_FLIGHT))) as client:
                    client.do("submit", jobs)
                    client.die_during("recover", jobs)
                with rig.client(setting) as client:
                    run = client.do("recover", jobs)
            require_each_effect_once(setting, jobs)
            if run["tasks"] != count:
                raise BenchmarkError(f"{entrant.label} resumed {run['tasks']} tasks of {count}.")
            yield sample(entrant, case, tasks=count, seconds=run["seconds"])


def sizing(rig: Rig, plan: Plan) -> Iterator[Row]:
    """What a task costs the Postgres server."""
    for entrant in interleave(
        [each for each in plan.ours if each.database == "postgres"], min(plan.rounds, FEW_ROUNDS)
    ):
        jobs = new_jobs(plan.tasks or SIZING_TASKS)
        with rig.database(entrant) as database, rig.client(rig.setting(entrant, database)) as client:
            client.do("run", new_jobs(WARM_UP_TASKS))
            before = database.live_bytes(), database.mark(), database.server_cpu_seconds()
            client.do("run", jobs)
            cpu, wal = database.server_cpu_seconds() - before[2], database.mark() - before[1]
            totals = {"cpu_ms": 1000 * cpu, "wal_kb": wal / 1000, "kb": (database.live_bytes() - before[0]) / 1000}
        yield sample(entrant, "", **{name: total / len(jobs) for name, total in totals.items()})


def direct(rig: Rig, plan: Plan) -> Iterator[Row]:
    """A wrapped call against a DBOS workflow with one step. Neither has a model."""
    entrants = [replace(each, form=None) for each in plan.durable("create") if each.system in ("ours", "dbos")]
    for entrant, callers in interleave([(each, callers) for each in entrants for callers in CALLERS], plan.rounds):
        warm_up = new_jobs(IN_FLIGHT, calls=1)
        jobs = new_jobs(plan.tasks or int(plan.seconds * JOBS_PER_SECOND) + IN_FLIGHT, calls=1)
        with rig.database(entrant) as database:
            setting = rig.setting(entrant, database, callers=callers)
            with rig.client(setting) as client:
                client.do("run", warm_up)
                run = client.do("run", jobs, None if plan.tasks else plan.seconds)
        calls = int(run["tasks"])
        require_each_effect_once(setting, warm_up + jobs[:calls])
        yield sample(
            entrant, callers, calls_per_second=calls / run["seconds"], cpu_ms=1000 * run["cpu_seconds"] / calls
        )


def procedure(rig: Rig, plan: Plan) -> Iterator[Row]:
    """Three side effects and no model. Each system is tried in every setting, and its best median is reported."""
    entrants = [replace(each, form=None) for each in plan.durable("create") if each.system in WAYS]
    trials: dict[Entrant, list[tuple[float, str, int]]] = {entrant: [] for entrant in entrants}
    for entrant, way in interleave([(each, way) for each in entrants for way in WAYS[each.system]], 1):
        tried = WAYS[entrant.system][way]
        for figures in time_procedures(rig, replace(plan, seconds=plan.seconds * TRIAL_SHARE), entrant, way, tried):
            trials[entrant].append((figures["tasks_per_second"], way, int(figures["in_flight"])))
            yield sample(entrant, f"trial with {way}", **figures)
    rounds: dict[tuple[Entrant, str, int], list[Row]] = {
        (entrant, way, lanes): [] for entrant in entrants for _, way, lanes in sorted(trials[entrant])[-FINALISTS:]
    }
    for entrant, way, lanes in interleave(list(rounds), plan.rounds):
        (figures,) = time_procedures(rig, plan, entrant, way, [lanes])
        rounds[entrant, way, lanes].append(row := sample(entrant, f"round with {way}", **figures) | {"way": way})
        yield row
    for entrant in entrants:
        its = [rows for (whose, _, _), rows in rounds.items() if whose == entrant]
        best = max(its, key=lambda rows: statistics.median(row["tasks_per_second"] for row in rows))
        yield from (row | {"case": "best"} for row in best)


def time_procedures(rig: Rig, plan: Plan, entrant: Entrant, way: str, in_flight: Sequence[int]) -> list[Row]:
    """The figures for each number of tasks in flight, from one process."""
    measured = []
    with rig.database(entrant) as database:
        setting, done = rig.setting(entrant, database, way=way), new_jobs(WARM_UP_TASKS)
        with rig.client(setting) as client:
            client.do("run", done)
            for lanes in in_flight:
                jobs = new_jobs(plan.tasks or int(plan.seconds * JOBS_PER_SECOND) + lanes)
                mark, server_cpu = database.mark(), database.server_cpu_seconds()
                run = client.do("run", jobs, None if plan.tasks else plan.seconds, lanes)
                server_cpu, tasks = database.server_cpu_seconds() - server_cpu, int(run["tasks"])
                done += jobs[:tasks]
                measured.append(
                    {
                        "in_flight": lanes,
                        "tasks_per_second": tasks / run["seconds"],
                        "cpu_ms": 1000 * (run["cpu_seconds"] + server_cpu) / tasks,
                        "loop_ms": 1000 * run["loop_seconds"] / tasks,
                        "threads_ms": 1000 * (run["cpu_seconds"] - run["loop_seconds"]) / tasks,
                        "server_ms": 1000 * server_cpu / tasks,
                        "commits": database.commits_since(mark) / tasks,
                    }
                )
    require_each_effect_once(setting, done)
    return measured


def long_procedure(rig: Rig, plan: Plan) -> Iterator[Row]:
    """What a step costs in a short procedure and in a long one, each of which runs alone."""
    cases = [(entrant, case) for entrant in plan.ours for case in PROCEDURE_STEPS]
    for entrant, case in interleave(cases, min(plan.rounds, FEW_ROUNDS)):
        steps = PROCEDURE_STEPS[case]
        warm_up, jobs = new_jobs(1), new_jobs(1, calls=steps)
        with rig.database(entrant) as database:
            setting = rig.setting(entrant, database, way="def tools")
            with rig.client(setting) as client:
                client.do("run", warm_up)
                server_cpu = database.server_cpu_seconds()
                run = client.do("run", jobs)
                cpu = run["cpu_seconds"] + database.server_cpu_seconds() - server_cpu
        require_each_effect_once(setting, warm_up + jobs)
        yield sample(entrant, case, ms=1000 * run["seconds"] / steps, cpu_ms=1000 * cpu / steps)


def startup(rig: Rig, plan: Plan) -> Iterator[Row]:
    if not plan.ours:
        return
    entrant = plan.ours[0]
    with rig.database(entrant) as database:
        with rig.client(rig.setting(entrant, database)) as client:
            client.do("run", new_jobs(WARM_UP_TASKS))
        commands = {
            "workflow --help": [WORKFLOW, "--help"],
            "workflow list": [WORKFLOW, "list", "--db", database.url],
            BASELINE_IMPORT: [sys.executable, "-c", BASELINE_IMPORT],
        }
        # This untimed pass also warms the caches.
        loads_sdk = {name: imports_sdk(command) for name, command in commands.items()}
        for name in interleave(list(commands), plan.rounds):
            started = time.perf_counter()
            subprocess.run(commands[name], check=True, capture_output=True)
            yield {"entrant": name, "case": "", "seconds": time.perf_counter() - started, "sdk": int(loads_sdk[name])}


def imports_sdk(command: list[str]) -> bool:
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
    return re.search(r"\| +openai(\.|$)", imports, re.MULTILINE) is not None


SECTIONS: dict[str, Callable[[Rig, Plan], Iterator[Row]]] = {
    "throughput": throughput,
    "slow-commits": slow_commits,
    "batch": batch,
    "long-task": long_task,
    "large-results": large_results,
    "wake": wake,
    "duplicates": duplicates,
    "storage": storage,
    "large-log": large_log,
    "resume": resume,
    "sizing": sizing,
    "direct": direct,
    "procedure": procedure,
    "long-procedure": long_procedure,
    "startup": startup,
}
