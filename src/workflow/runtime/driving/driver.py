"""Drives one claimed task: asks `decide`, does what it says, and parks the task when nothing can be done.

Nothing leaves the process, and no user code runs, while a step is staged and not committed.
"""

import asyncio
from typing import assert_never

from workflow.core.codes import Resumed, Status, WaitReason
from workflow.core.text import Json
from workflow.ledger.operation import OperationStatus
from workflow.log.masking import Masker
from workflow.log.steps import Kind, Step
from workflow.loop.actions import (
    Action,
    Attempt,
    Block,
    Done,
    Fetch,
    Join,
    Look,
    Plan,
    Reconcile,
    Replay,
    SendRequest,
    Validate,
    Wait,
    Write,
)
from workflow.loop.decide import decide
from workflow.loop.recovery import CRASHES_BEFORE_ISOLATING_REQUESTS, CRASHES_BEFORE_ISOLATION
from workflow.loop.state import State
from workflow.responses.replies import brief
from workflow.runtime.driving.answers import validate
from workflow.runtime.driving.calls import Calls
from workflow.runtime.driving.held_task import HeldTask, is_only_waking
from workflow.runtime.driving.journal import Journal, Lost
from workflow.runtime.driving.requester import Requester
from workflow.runtime.resources import PreparedAgent, Resources, sensitive_fields
from workflow.runtime.runs import ASKED_TO_STOP, Run, Stop
from workflow.runtime.tracing.observer import Observer
from workflow.store.appends import Release, Stale
from workflow.store.tasks import Log, read_logs, read_rows

# Giving a task up and claiming it again costs two commits and a reload, which a shorter wait is not worth.
_LONGEST_WAIT_IN_SLOT_SECONDS = 1.0
_OPERATION_POLL_SECONDS = 0.5
# A response that is nearly here has been paid for. A slow one must not hold up a shutdown.
_REQUEST_GRACE_SECONDS = 5.0

_USER_CODE = (Plan, Attempt, Replay, Reconcile, Validate)
_NEW_WORK = (Plan, Attempt, Replay, Reconcile, SendRequest, Fetch)


class Driver:
    def __init__(self, resources: Resources, ready: PreparedAgent, run: Run, journal: Journal) -> None:
        self._held = held = HeldTask(resources, ready, run, journal)
        self._calls, self._requester = Calls(held), Requester(held)
        self._claimed_at: Step | None = journal.state.halt
        self._lost = False
        self._give_up_request_at: float | None = None
        self.task_id = journal.state.task_id

    @classmethod
    def of_new_task(cls, resources: Resources, ready: PreparedAgent, run: Run, row: Json, submitted: Step) -> "Driver":
        """The task's row and first step commit together with its first request."""
        masker = Masker(submitted.fact("sensitive", {}))
        observer = Observer(row["id"], (), run.listener, resources.store.clock.now)
        journal = Journal(resources.store, State(row["id"]), 1, masker, observer)
        journal.stage([submitted])
        journal.new_task = row | {"status": Status.RUNNING, "worker": journal.worker, "created_at": submitted.at}
        return cls(resources, ready, run, journal)

    @classmethod
    def of_claim(cls, resources: Resources, ready: PreparedAgent, run: Run, log: Log) -> "Driver":
        observer = Observer(log.row.id, log.steps, run.listener, resources.store.clock.now)
        driver = cls(resources, ready, run, _journal(resources, ready, observer, log))
        state = driver.state
        if state.seq > 1:
            # A log that ends with no step that gave the task up was left by a worker that died.
            driver._held.stage(
                Step(Kind.RESUMED, status=Resumed.CRASH if state.status is Status.RUNNING else Resumed.WAKE)
            )
        return driver

    @property
    def state(self) -> State:
        return self._held.state

    @property
    def token(self) -> int | None:
        """None until the task is in the log."""
        return None if self._held.journal.new_task else self._held.journal.token

    def lose(self) -> None:
        self._lost = True
        self._held.wake()

    async def drive(self) -> Release:
        """Raises Lost if the task was taken away, or if a new task's id was already in use."""
        with self._held.journal.observer.task(lambda: self.state):
            return await self._drive()

    async def _drive(self) -> Release:
        held = self._held
        held.run.on_stop.add(held.wake)
        try:
            if self.state.crashes:
                await held.commit()  # the crash counts even if the next one comes at once
            while True:
                try:
                    if park := await self._act(decide(held.state, held.now(), held.observed)):
                        return park
                except Stale:
                    await self._reload()
        except Lost:
            self._leave_attempts()
            await self._requester.cancel_unstored()
            raise
        finally:
            held.run.on_stop.discard(held.wake)
            held.resources.gate.end_isolation(self.task_id)
            self._requester.give_up()
            self._leave_attempts()

    async def _act(self, action: Action) -> Release | None:
        held = self._held
        if self._lost:
            raise Lost
        if not held.state.isolated:
            held.resources.gate.end_isolation(self.task_id)
        if held.run.stopped and isinstance(action, (*_NEW_WORK, Join, Wait)):
            return await self._wind_down(held.run.stopped, action)
        if held.state.crashes and self._must_isolate(action):
            await held.commit()
            await held.resources.gate.isolate(self.task_id)
            held.stage(Step(Kind.ISOLATED))
            await held.commit()
            return None
        match action:
            case Join():
                await self._join(None)
            case Write():
                held.record(action)
            case Look():
                await held.look(action.operation_id)
            case Plan():
                await self._calls.plan(action.call)
            case Attempt():
                await self._calls.attempt(action.call, action.operation)
            case Replay():
                await self._calls.replay(action.call, action.operation)
            case Reconcile():
                await self._calls.reconcile(action.call, action.operation)
            case SendRequest():
                await self._requester.request()
            case Fetch():
                await self._requester.fetch(action.response_id, cancel=action.cancel)
            case Validate():
                await validate(held, action.text)
            case Wait():
                return await self._wait(action)
            case Block():
                return await self._block(action)
            case Done():
                halt = held.state.halt or Step(Kind.FAILED)
                return await self._park(Release(held.state.status, halt.code, finished_at=halt.at))
            case _:
                assert_never(action)
        return None

    @property
    def _busy(self) -> bool:
        return bool(self._held.observed.running) or self._held.observed.requesting

    def _must_isolate(self, action: Action) -> bool:
        state = self.state
        threshold = CRASHES_BEFORE_ISOLATING_REQUESTS if isinstance(action, SendRequest) else CRASHES_BEFORE_ISOLATION
        return isinstance(action, (*_USER_CODE, SendRequest)) and state.crashes >= threshold and not state.isolated

    async def _join(self, timeout: float | None) -> None:
        held = self._held
        stopped = held.run.stopped
        await held.commit_news()
        if not self._lost and held.run.stopped is stopped:  # either may have come during the commit
            await held.next_news(timeout)

    async def _wait(self, wait: Wait) -> Release | None:
        held = self._held
        left = None if wait.until is None else wait.until - held.now()
        brief_wait = left is not None and left <= _LONGEST_WAIT_IN_SLOT_SECONDS
        if not self._busy and (not brief_wait or wait.reason is WaitReason.BACKGROUND):
            return await self._park_held(Kind.WAITING, wait, _WAITING_FOR[wait.reason])
        if wait.until is not None and not self._busy:
            left = held.store.clock.seconds_until(wait.until)
        await self._join(_OPERATION_POLL_SECONDS if left is None else left)
        self._look_again()
        return None

    async def _block(self, block: Block) -> Release | None:
        if not self._busy:
            return await self._park_held(Kind.BLOCKED, block, block.message)
        await self._join(None)
        return None

    def _look_again(self) -> None:
        self._held.observed.operations.clear()
        self._held.observed.obstacles.clear()

    async def _park_held(self, kind: Kind, hold: Wait | Block, message: str) -> Release:
        held, call, operation = self._held, hold.call, hold.operation
        until = hold.until if isinstance(hold, Wait) else None
        step = Step(kind, code=hold.reason, message=brief(message), facts={"until": until} if until else None)
        step.call_id, step.name = (call.call_id, call.tool) if call else (None, operation.tool if operation else None)
        step.operation_id = operation.id if operation else call.operation_id if call else None
        before = self._claimed_at
        unchanged = before and (before.kind, before.code, before.call_id) == (kind, step.code, step.call_id)
        if unchanged and is_only_waking(held.journal.staged):
            held.journal.discard_staged()  # polling must not grow the log
        else:
            held.stage(step)
        watched = (operation.id, operation.version) if operation else (None, None)
        status = Status.BLOCKED if kind is Kind.BLOCKED else Status.WAITING
        return await self._park(Release(status, hold.reason, until, *watched))

    async def _wind_down(self, stop: Stop, action: Action) -> Release | None:
        held, request = self._held, self.state.request
        if held.observed.requesting and not (request and request.operation_id):
            grace = 0.0 if request is None else _REQUEST_GRACE_SECONDS if stop is ASKED_TO_STOP else float("inf")
            now = asyncio.get_running_loop().time()
            self._give_up_request_at = min(self._give_up_request_at or float("inf"), now + grace)
            if now >= self._give_up_request_at:
                self._requester.give_up()
            else:
                await self._join(min(self._give_up_request_at - now, _REQUEST_GRACE_SECONDS))
            return None
        if self._busy:
            await self._join(None)
            return None
        held.stage(Step(Kind.RELEASED, code=stop.code, message=brief(stop.message)))
        due_at = action.until if isinstance(action, Wait) and action.operation is None else None
        return await self._park(Release(Status.QUEUED, stop.code, due_at or self.state.created_at))

    async def _park(self, park: Release) -> Release:
        state = self.state
        if state.status is Status.CANCELLED and state.halt:
            park = Release(Status.CANCELLED, due_at=park.due_at, finished_at=state.halt.at)
        await self._held.journal.commit(park=park)
        self._held.committed()
        return park

    async def _reload(self) -> None:
        """A commit was refused because an operation had changed. Start again from the log, keeping results in hand."""
        held = self._held
        log = await held.store.read_async(
            lambda connection: read_logs(connection, list(read_rows(connection, [self.task_id]).values()))[0]
        )
        if log.row.token != held.journal.token:
            raise Lost
        held.journal = _journal(held.resources, held.prepared, held.journal.observer, log)
        self._look_again()
        for attempt in held.unlaunched:
            held.observed.running.discard(attempt.context.call_id)
            attempt.never_launch()
        held.unlaunched.clear()
        ended, held.unrecorded = held.unrecorded, []
        held.launched.update(ended)
        for attempt in ended:
            current = await held.look(attempt.operation.id) if attempt.operation else None
            if current and (current.status, current.attempt) != (OperationStatus.STARTED, attempt.context.attempt):
                held.launched.discard(attempt)
                attempt.leave(recorded=False)
            else:
                attempt.operation = current
        for attempt in ended:
            self._calls.finish(attempt)

    def _leave_attempts(self) -> None:
        held = self._held
        for attempt in held.unlaunched:
            attempt.never_launch()
        for attempt in [*held.launched, *held.unrecorded]:
            attempt.leave(recorded=False)
        held.unlaunched, held.launched, held.unrecorded = [], set(), []


_WAITING_FOR = {
    WaitReason.BACKOFF: "Waiting before the next try.",
    WaitReason.SETTLE: "Waiting until the attempt that was cut off can no longer take effect.",
    WaitReason.OPERATION: "Waiting for another call's attempt at the same operation to be settled.",
    WaitReason.BACKGROUND: "Waiting for a background response.",
    WaitReason.TOOL_PAUSED: "The tool is paused, because it keeps timing out or raising.",
}


def _journal(resources: Resources, ready: PreparedAgent, observer: Observer, log: Log) -> Journal:
    state, today = log.state(), sensitive_fields(ready.agent)
    masker = Masker({name: {*state.sensitive.get(name, ()), *today.get(name, ())} for name in state.sensitive | today})
    if masker:
        for step in [step for _, steps in log.ancestors for step in steps] + log.steps:
            masker.learn(step)
    return Journal(resources.store, state, log.row.token, masker, observer)
