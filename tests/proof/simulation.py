"""Two workers, an operator and a clock around one log, with the seven guarantees checked from outside."""

import json
import threading
from collections import Counter
from contextlib import suppress

from tests.proof.logs import check_steps, of_kind
from tests.proof.workers import LEASE, Worker
from tests.proof.world import SETTLE, TIMEOUT, Ledger, tools
from workflow import Agent, DecisionRefused, Engine, ToolContext, ToolError, tool
from workflow.testing import SettableClock, call, say

FINISHED = ("completed", "failed", "cancelled")


class HeldClock(SettableClock):
    """Cannot jump while `lock` is held, so that what an operator has just seen is still true when they report it."""

    def __init__(self):
        super().__init__(skip_waits=True)
        self.lock = threading.RLock()

    def advance(self, seconds):
        with self.lock:
            super().advance(seconds)


class Simulation:
    def __init__(self, log, server, hosts, tasks, fates):
        """`tasks` holds each task's turns of calls, and `fates` what becomes of each tool entry in turn."""
        self.log, self.server, self.clock = log, server, HeldClock()
        self.ledger, self.fates = Ledger(self.clock), iter(fates)
        self.ids = [f"task-{number}" for number in range(len(tasks))]
        self.breaches, self.entries, self.requests = [], Counter(), Counter()
        self._held_before_commit, self._let_in, self._seen_steps = {}, threading.local(), {}
        server.script = self._model
        url, declared = log.emptied(), [*tools(self.ledger, self._enter).values(), self._approved_write()]
        self.workers = [
            Worker(portal, Agent("shop", tools=declared, client=client), url, self.clock, self._watch)
            for portal, client in hosts
        ]
        self.operator = Engine([], url, clock=self.clock)
        with Engine([Agent("shop", tools=declared)], url, clock=self.clock) as engine:
            for id, turns in zip(self.ids, tasks, strict=True):
                engine.submit("shop", json.dumps({"id": id, "turns": turns}), id=id)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (*self.workers, self.operator):
            each.close()

    def play(self, move, *details):
        getattr(self, move)(*details)
        self._check_append_only()

    def work(self, number, mishap, at, after):
        self.workers[number].go(mishap, at, after)
        self._wait_until_still(number)

    def race(self):
        for worker in self.workers:
            worker.go()
        for number in range(len(self.workers)):
            self._wait_until_still(number)

    def wait(self, seconds):
        self.clock.advance(seconds)

    def decide(self, decision, number):
        with suppress(DecisionRefused):
            getattr(self.operator, decision)(self.ids[number % len(self.ids)], by="operator")

    def resolve(self, give_up=False):
        """Reports on every unsettled operation what the ledger shows now, blind to requests still on their way."""
        unsettled = "SELECT * FROM workflow_operations WHERE status IN ('started', 'unknown')"
        for operation in self.log.query(unsettled):
            with self.clock.lock, suppress(DecisionRefused):
                found = self.ledger.effects(operation.tool, operation.key)
                verdict = {"applied": found[0].receipt} if found else {"failed" if give_up else "not_applied": True}
                self.operator.resolve(operation.id, by="operator", **verdict)

    def finish(self):
        """With no more mishaps every task must end or block, and then end once an operator has done their part."""
        for _ in range(30):
            self.clock.advance(LEASE)
            for worker in self.workers:
                worker.go()
            for worker in self.workers:
                worker.join()
            self.workers[0].go()
            self.workers[0].join()
            tasks = self.operator.get_many(self.ids)
            if all(task.status in FINISHED for task in tasks):
                break
            self.clock.advance(TIMEOUT + SETTLE)
            self.resolve()
            for task in tasks:
                if task.blocked and task.blocked.reason != "outcome_unknown":
                    self.decide("approve" if task.blocked.reason == "approval" else "retry", self.ids.index(task.id))
        for worker in self.workers:
            worker.close()
        assert {task.status for task in tasks} <= {"completed", "cancelled"}, [task.to_json() for task in tasks]
        self._check_append_only()
        assert self.breaches == []
        assert self.server.rejections == []
        assert self.operator.verify() == []
        for task in tasks:
            self._check_task(task)
        for operation in self.log.query("SELECT * FROM workflow_operations"):
            count = len(self._receipts(operation.tool, operation.key))
            assert count in {"succeeded": [1], "failed": [0]}.get(operation.status, [0, 1]), operation

    def _wait_until_still(self, number):
        held = (
            "SELECT 1 FROM workflow_tasks t JOIN workflow_workers w ON w.id = t.worker"
            " WHERE w.id = :other AND w.expires_at > :now"
        )
        other = self.workers[1 - number]
        self.workers[number].wait_until_still(lambda: self.log.query(held, other=other.id, now=self.clock.now()))

    def _receipts(self, name, order):
        if name == "transactional":
            rows = self.log.query("SELECT call_id FROM postings WHERE order_id = :order", order=order)
            return [f"{order} by {row.call_id}" for row in rows]
        return [entry.receipt for entry in self.ledger.effects(name, order, ever=True)]

    def _check_task(self, task):
        steps = self.log.steps(task.id)
        check_steps(steps)
        for made in task.calls:
            if made.tool == "read":
                continue
            receipts = self._receipts(made.tool, made.arguments["order"])
            assert len(receipts) <= 1, f"{made.tool} was repeated: {receipts}"
            if made.envelope and made.envelope["ok"]:
                assert [made.envelope["data"]] == receipts, "the model was told of a success that did not happen"
            elif made.envelope:
                assert not any(each.endswith(made.call_id) for each in receipts), "a success was reported as a failure"
        approved = {step.call_id for step in of_kind(steps, "decision") if step.name == "approve"}
        assert {step.call_id for step in of_kind(steps, "tool_started") if step.name == "approved_write"} <= approved

    def _check_append_only(self):
        steps = {(step.task_id, step.seq): step for step in self.log.query("SELECT * FROM workflow_steps")}
        assert all(steps.get(key) == step for key, step in self._seen_steps.items()), "a stored step changed"
        self._seen_steps = steps

    def _require(self, holds, breach):
        """For checks on the engine's own threads, where an exception would be taken for a tool's or a commit's."""
        if not holds:
            self.breaches.append(breach)

    async def _model(self, turn):
        task = json.loads(turn.input)
        self.requests[task["id"]] += 1
        rows = len(of_kind(self.log.steps(task["id"]), "request"))
        self._require(self.requests[task["id"]] <= rows, "a request was sent before its row was committed")
        if turn.number >= len(task["turns"]):
            return say("Done.")
        return [call(name, order=order) for name, order in task["turns"][turn.number]]

    def _enter(self, ctx, name, act):
        started = {(step.call_id, step.attempt) for step in of_kind(self.log.steps(ctx.task_id), "tool_started")}
        attempt = (ctx.call_id, ctx.attempt)
        self.entries[attempt] += 1
        self._require(attempt in started, f"{name} was entered before its row was committed")
        self._require(self.entries[attempt] == 1, f"one attempt entered {name} twice")
        self._require(self._let_in.at < ctx.deadline, f"{name} was entered after its deadline")
        fate = next(self.fates, "works")
        if fate == "refuses":
            raise ToolError("REFUSED", "Not today.")
        if fate == "raises before":
            raise ConnectionError("Nothing was sent.")
        result = act(in_transit=fate == "lands late")
        if fate == "raises after":
            raise ConnectionError("The reply was lost.")
        return result

    def _approved_write(self):
        @tool(key="order", approval=True, timeout=TIMEOUT, settle=SETTLE)
        def approved_write(ctx: ToolContext, order: str) -> str:
            """Write an order off."""
            return self._enter(
                ctx, "approved_write", lambda **how: self.ledger.send(ctx, "approved_write", order, **how)
            )

        return approved_write

    def _watch(self, worker, point):
        self._let_in.at = self.clock.now()
        if point == "before commit":
            # The commit holds its rows' locks, so this reading from outside is how they stood when it wrote them.
            rows = self.log.query("SELECT id, worker, last_seq FROM workflow_tasks")
            self._held_before_commit[worker] = {row.id: row for row in rows}
        elif point == "after commit":
            before = self._held_before_commit[worker]
            for step in self.log.query("SELECT task_id, seq FROM workflow_steps WHERE actor = :me", me=worker):
                row = before[step.task_id]
                self._require(step.seq <= row.last_seq or row.worker == worker, "a worker advanced a task it had lost")
