"""One run: tasks go in a wave at a time, each wave meets a signal, and the ledger is then compared with the log."""

import asyncio
import json
import os
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tenacity import Retrying, stop_after_attempt

from tests.chaos import app
from tests.chaos.fleet import Fleet
from tests.support.backups import Backup, copy_database
from tests.support.postgres import Postgres
from tests.support.sql import column, query
from workflow import AsyncEngine, Operator, Task
from workflow.testing import ScriptedServer

# Longer than the lease, and shorter than the deadline plus settle.
FREEZE_SECONDS = (app.LEASE_SECONDS * 1.25, app.LEASE_SECONDS * 2.5)
# Nothing waits this long for a reason, so a run that makes no progress for this long is stuck.
STUCK_SECONDS = 120.0
FAULTS = ("repeated_effects", "lost_effects", "wrong_answers", "unfinished", "rejected_requests", "log_breaches")
FAULTS += ("false_alarms", "started_before_the_rewind_was_seen", "blocked_despite_the_damaged_log")

Plan = list[dict[str, str]]

_INSIDE_A_SIDE_EFFECT = """
    SELECT t.worker FROM workflow_tasks t JOIN workflow_operations o ON o.task_id = t.id
    WHERE t.worker IS NOT NULL AND o.status = 'started'
"""
_STARTS_SINCE = (
    "SELECT count(*) FROM workflow_steps WHERE kind = 'tool_started' AND operation_id IS NOT NULL AND at > :at"
)
_BLOCKED_BY_THE_RESTORE = """
    SELECT count(*) FROM workflow_tasks t WHERE t.status = 'blocked' AND NOT EXISTS (
        SELECT 1 FROM workflow_steps s
        WHERE s.task_id = t.id AND s.kind = 'tool_finished' AND s.status IN ('interrupted', 'timeout'))
"""
_EVIDENCE = {
    "takeovers": "SELECT count(*) FROM workflow_steps WHERE kind = 'resumed' AND status = 'crash'",
    "attempts_cut_off": "SELECT count(*) FROM workflow_steps WHERE kind = 'tool_finished' AND status = 'interrupted'",
    "settled_by_reconciler": "SELECT count(*) FROM workflow_steps WHERE kind = 'reconciled'"
    " AND facts LIKE '%reconciler%' AND status IN ('applied', 'not_applied')",
    "late_results": "SELECT count(*) FROM workflow_events WHERE action = 'late_success'",
    "replays": "SELECT count(*) FROM workflow_steps WHERE kind = 'function_call_output' AND status = 'replayed'",
}


class Wave(NamedTuple):
    numbers: range  # of its tasks
    kills: bool  # or else it freezes
    restarts: bool


def plan_tasks(count: int, chance: random.Random) -> Plan:
    """One in ten asks for the same operation as the task before it, unless that could wait for a person."""
    tasks: Plan = []
    for number in range(count):
        again = tasks and tasks[-1]["tool"] != "blind_write" and chance.random() < 0.1
        tasks.append(tasks[-1] if again else {"tool": chance.choice(app.TOOLS), "order": f"order-{number}"})
    return tasks


def _agent_for(number: int) -> str:
    """One task in four is a procedure's."""
    return "chaos" if number % 4 else "onboard"


async def _submit(engine: AsyncEngine, plan: Plan, wave: Wave) -> None:
    await asyncio.gather(*(engine.submit(_agent_for(n), json.dumps(plan[n]), id=str(n)) for n in wave.numbers))


class Storm:
    def __init__(self, postgres: Postgres | None, server: ScriptedServer, folder: Path, seed: int) -> None:
        self.postgres, self.server, self.ledger = postgres, server, app.Ledger(folder)
        self.database = postgres.create_database() if postgres else f"sqlite:///{folder / 'workflow.db'}"
        self.chance = random.Random(seed)
        self.false_alarms = 0
        self.blows: Counter[str] = Counter(sigkills=0, sigstops=0, postgres_restarts=0)

    async def run(
        self, tasks: int, signals: int, restarts: int, workers: int, *, restore: bool, from_log: bool
    ) -> dict[str, Any]:
        began, plan = time.monotonic(), plan_tasks(tasks, self.chance)
        restart_waves = self.chance.sample(range(signals), restarts)
        kills = self.chance.sample(range(signals), signals // 2)
        waves = [
            Wave(range(n * tasks // signals, (n + 1) * tasks // signals), n in kills, n in restart_waves)
            for n in range(signals)
        ]
        query(self.database, app.POSTINGS)
        first_half = waves[: signals // 2] if restore else []
        restored = await self._until_the_restore(plan, first_half, workers, from_log) if restore else {}
        async with AsyncEngine(app.build_agents(self.ledger), self.database) as engine:
            with Fleet(workers, self.database, self.ledger, self.server.env) as fleet:
                for wave in first_half:
                    await _submit(engine, plan, wave)
                await self._weather(engine, fleet, plan, waves[len(first_half) :])
                drained = await self._until(engine, fleet, ["queued", "running", "waiting"], at_most=0)
            self.false_alarms += bool((await engine.stats()).rewound)
            if drained:
                # The last worker to thaw may have woken blocked tasks with late results, just as the fleet was ended.
                os.environ.update(self.server.env)
                await engine.resume()
            found = await engine.get_many([str(number) for number in range(tasks)])
            breaches = await engine.verify()
        for breach in breaches:
            print(f"Breach: {breach}", file=sys.stderr)
        verdict = (
            self._judge(plan, found) | {"log_breaches": len(breaches), "false_alarms": self.false_alarms} | restored
        )
        if from_log:
            verdict["blocked_despite_the_damaged_log"] = column(self.database, _BLOCKED_BY_THE_RESTORE)[0]
        evidence = {name: column(self.database, statement)[0] for name, statement in _EVIDENCE.items()}
        seconds = round(time.monotonic() - began)
        return {"tasks": tasks, **self.blows, **verdict, **evidence, "seconds": seconds}

    async def _weather(self, engine: AsyncEngine, fleet: Fleet, plan: Plan, waves: list[Wave]) -> None:
        for wave in waves:
            # Two workers stay awake, so that there is always one to take over.
            while len(fleet.running()) < 3:
                await asyncio.sleep(0.05)
            await _submit(engine, plan, wave)
            await self._until(engine, fleet, ["queued"], at_most=len(wave.numbers) // 2)
            await self._signal(fleet, kill=wave.kills)
            if wave.restarts:
                await asyncio.to_thread(self.postgres.restart, "immediate")
                self.blows["postgres_restarts"] += 1
            if (sent := self.blows["sigkills"] + self.blows["sigstops"]) % 10 == 0:
                print(f"{wave.numbers.stop} tasks submitted, {sent} signals sent", file=sys.stderr)

    async def _until_the_restore(self, plan: Plan, waves: list[Wave], workers: int, from_log: bool) -> dict[str, int]:
        """The backup is taken half way through these waves, and restored in place.

        The workers run on meanwhile, unless the damaged log is to be kept. Then they are all killed first.
        """
        async with AsyncEngine(app.build_agents(self.ledger), self.database) as engine:
            with Fleet(workers, self.database, self.ledger, self.server.env) as fleet:
                await self._weather(engine, fleet, plan, waves[: len(waves) // 2])
                backup = await asyncio.to_thread(Backup, self.database, self.ledger.folder)
                backed_up_at = time.time()
                await self._weather(engine, fleet, plan, waves[len(waves) // 2 :])
                self.false_alarms += bool((await engine.stats()).rewound)
                lost = column(self.database, _STARTS_SINCE, at=backed_up_at)[0]
                if not from_log:
                    # The restore can lose a deadlock with a worker.
                    await asyncio.to_thread(Retrying(stop=stop_after_attempt(20), reraise=True), backup.restore)
                    await fleet.until_rewound(STUCK_SECONDS)
        if from_log:
            return {"attempts_forgotten": lost} | await asyncio.to_thread(self._restore_and_copy, backup)
        unnoticed = column(self.database, _STARTS_SINCE, at=backed_up_at)[0]
        with Operator(self.database) as operator:
            operator.recover(carefully=True, by="chaos")
        return {"attempts_forgotten": lost, "started_before_the_rewind_was_seen": unnoticed}

    def _restore_and_copy(self, backup: Backup) -> dict[str, int]:
        damaged = self.postgres.create_database() if self.postgres else f"sqlite:///{self.ledger.folder / 'damaged.db'}"
        copy_database(self.database, damaged, self.ledger.folder)
        backup.restore()
        with Operator(self.database) as operator:
            agents = app.build_agents(self.ledger)
            taken = operator.recover(from_log=damaged, agents=agents, nothing_lost=True, by="chaos")
        if taken.findings:
            raise SystemExit(f"The recovery had findings: {taken.findings}")
        return {"tasks_copied": taken.tasks, "writes_made_again": taken.writes}

    async def _until(self, engine: AsyncEngine, fleet: Fleet, statuses: list[str], *, at_most: int) -> bool:
        """False if it gave up on tasks that are stuck, which the report then counts as unfinished."""
        fewest, since = float("inf"), time.monotonic()
        while time.monotonic() - since < STUCK_SECONDS or fleet.frozen:
            fleet.running()
            left = sum((await engine.counts(status=statuses)).values())
            if left <= at_most and not (at_most == 0 and fleet.frozen):
                return True
            if left < fewest:
                fewest, since = left, time.monotonic()
            await asyncio.sleep(0.1)
        return False

    async def _signal(self, fleet: Fleet, *, kill: bool) -> None:
        """The victim is a worker that is inside a side effect, if one soon is."""
        for _ in range(25):
            inside = await asyncio.to_thread(column, self.database, _INSIDE_A_SIDE_EFFECT)
            if holders := {int(worker.split(":")[-2]) for worker in inside} & fleet.running():
                break
            await asyncio.sleep(0.02)
        victims, pick, seconds = fleet.running(), self.chance.random(), self.chance.uniform(*FREEZE_SECONDS)
        pids = sorted(holders & victims or victims)
        pid = pids[int(pick * len(pids))]
        fleet.kill(pid) if kill else fleet.freeze(pid, seconds)
        self.blows["sigkills" if kill else "sigstops"] += 1

    def _judge(self, plan: Plan, found: list[Task]) -> dict[str, int]:
        postings = Counter(column(self.database, "SELECT order_id FROM postings"))
        tally = Counter(dict.fromkeys(("completed", "procedures_completed", "blocked_as_unknown", *FAULTS), 0))
        orders = {order for each in plan for order in (each["order"], *app.other_orders(each["order"]))}
        effects = {order: postings[order] + self.ledger.effects(order) for order in orders}
        tally["repeated_effects"] = sum(max(count - 1, 0) for count in effects.values())
        tally["rejected_requests"] = len(self.server.rejections)
        for wanted, task in zip(plan, found, strict=True):
            if task.status == "completed":
                tally["completed"] += 1
                tally["lost_effects"] += wanted["tool"] != "read" and not effects[wanted["order"]]
                if task.agent == "onboard":
                    tally["procedures_completed"] += 1
                    tally["lost_effects"] += sum(not effects[each] for each in app.other_orders(wanted["order"]))
                tally["wrong_answers"] += task.answer != wanted["order"]
            elif task.blocked and (wanted["tool"], task.blocked.reason) == ("blind_write", "outcome_unknown"):
                tally["blocked_as_unknown"] += 1
            else:
                tally["unfinished"] += 1
                print(f"Unfinished: {wanted['tool']} {json.dumps(task.to_json())}", file=sys.stderr)
        return dict(tally)
