"""Drives one claimed task: asks `decide`, does what it says, and parks the task when nothing can be done.

Nothing leaves the process, and no user code runs, while a step is staged and not committed.
"""

import asyncio
import math
from typing import Any, assert_never

from workflow.common.codes import SET_ASIDE, BlockReason, ResumeCause, Status, WaitReason
from workflow.common.text import Json, brief, label
from workflow.features.batch_api import delivery
from workflow.features.batches.admission import BatchGate
from workflow.features.masking.earlier_steps import EarlierSteps
from workflow.features.masking.masker import Masker
from workflow.features.tracing.observer import Observer
from workflow.ledger.operation import OperationStatus
from workflow.ledger.storage import Stale
from workflow.log import steps
from workflow.log.steps import Step
from workflow.loop import outcomes
from workflow.loop.actions import (
    Action,
    Attempt,
    Block,
    Collect,
    CollectChild,
    Done,
    Fetch,
    Join,
    ListUndos,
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
from workflow.runtime.driving.answers import validate
from workflow.runtime.driving.attempts import TaskAttempts
from workflow.runtime.driving.family import Family
from workflow.runtime.driving.held_task import HeldTask
from workflow.runtime.driving.hooks import Hooks
from workflow.runtime.driving.journal import Journal, Lost
from workflow.runtime.driving.requester import Requester
from workflow.runtime.resources import PreparedAgent, Resources, sensitive_fields
from workflow.runtime.runs import ASKED_TO_STOP, RETRY_OUTAGE_SECONDS, Run, Stop
from workflow.store.appends import Release
from workflow.store.tasks import Log, read_log

# Giving a task up and claiming it again costs two commits and a reload, which a shorter wait is not worth.
_LONGEST_WAIT_IN_SLOT_SECONDS = 1.0
_OPERATION_POLL_SECONDS = 0.5
# A run waits out a sleep or a pending operation's timeout of up to this long. It leaves a longer one to a later run.
LONGEST_WAIT_IN_A_RUN_SECONDS = 60.0
# A response that is nearly here has been paid for. A slow one must not hold up a shutdown.
_REQUEST_GRACE_SECONDS = 5.0

_USER_CODE = (Plan, Attempt, Replay, Reconcile, Validate)
_NEW_WORK = (Plan, Attempt, Replay, Reconcile, SendRequest, Fetch)


class Driver:
    def __init__(self, resources: Resources, prepared: PreparedAgent, run: Run, journal: Journal) -> None:
        self._held = held = HeldTask(resources, prepared, run, journal)
        self._hooks, self._requester = Hooks(held), Requester(held)
        self._family = Family(held)
        self._attempts = TaskAttempts(held, self._hooks, self._family)
        self._claimed_at: Step | None = journal.state.halt
        batch = journal.state.batch
        self._batch = None if batch is None else BatchGate(resources.batches, batch, held.commit_news)
        self._batch_stop: Stop | None = None
        self._lost = False
        self._give_up_request_at: float | None = None
        self.task_id = journal.state.task_id

    @classmethod
    def of_new_task(
        cls, resources: Resources, prepared: PreparedAgent, run: Run, row: Json, submitted: steps.Submitted
    ) -> "Driver":
        """The task's row and first step commit together with its first request."""
        masker = Masker(submitted.sensitive or {}, submitted.mask or ())
        observer = Observer(row["id"], (), run.listener, resources.store.clock.now, prepared.span_provider)
        journal = Journal(resources.store, State(row["id"]), 1, masker, observer, resources.on_woken)
        journal.salt = row.get("salt")
        journal.stage(Write([submitted]))
        journal.new_task = row | {
            "status": Status.RUNNING,
            "worker": journal.worker,
            "created_at": journal.state.created_at,
        }
        return cls(resources, prepared, run, journal)

    @classmethod
    def of_claim(cls, resources: Resources, prepared: PreparedAgent, run: Run, log: Log) -> "Driver":
        observer = Observer(
            log.row.id,
            log.steps,
            None if log.row.caller_id else run.listener,
            resources.store.clock.now,
            prepared.span_provider,
        )
        driver = cls(resources, prepared, run, _journal(resources, prepared, observer, log))
        state = driver.state
        if state.seq > 1:
            # A log that ends with no step that gave the task up was left by a worker that died.
            driver._held.stage(
                steps.Resumed(cause=ResumeCause.CRASH if state.status is Status.RUNNING else ResumeCause.WAKE)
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
            await self._family.read_subject()
            if self.state.crashes:
                await held.commit()  # the crash counts even if the next one comes at once
            while True:
                try:
                    if release := await self._act(decide(held.state, held.moment(), held.observed)):
                        return release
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
            if self._batch:
                self._batch.settle(self.state)

    async def _act(self, action: Action) -> Release | None:
        held = self._held
        if self._lost:
            raise Lost
        if not held.state.isolated:
            held.resources.gate.end_isolation(self.task_id)
        if self._batch and isinstance(action, _NEW_WORK) and not await self._batch_allows(self._batch, action):
            return None
        is_long = (
            isinstance(action, Wait) and (action.may_take_days or action.reason is WaitReason.JOB) and not self._busy
        )
        if (
            (stop := held.run.stopped or self._batch_stop)
            and isinstance(action, (*_NEW_WORK, Join, Wait))
            and not is_long
        ):
            return await self._wind_down(stop, action)
        if held.state.crashes and self._must_isolate(action):
            await held.commit()
            await held.resources.gate.isolate(self.task_id)
            held.stage(steps.Isolated())
            await held.commit()
            return None
        match action:
            case Join():
                await self._join(None)
            case Write():
                held.write(action)
            case Look():
                await held.look(action.operation_id)
            case Plan():
                await self._hooks.plan(action)
            case Attempt():
                await self._attempts.start(action)
            case Replay():
                await self._hooks.replay(action)
            case Reconcile():
                await self._hooks.reconcile(action)
            case CollectChild():
                await self._family.collect(action.call)
            case ListUndos():
                await self._family.list_undos()
            case SendRequest() if self._uses_batch_api:
                delivery.leave_request(held)
            case Collect():
                await delivery.collect(held, action.request)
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
                self._family.finished()
                state = held.state
                return await self._release(
                    Release(state.status, state.code, finished_at=state.halt.at if state.halt else None)
                )
            case _:
                assert_never(action)
        return None

    @property
    def _busy(self) -> bool:
        return bool(self._held.observed.running) or self._held.observed.requesting

    @property
    def _uses_batch_api(self) -> bool:
        return self._held.prepared.agent.uses_batch_api(self._batch.delivery if self._batch else None)

    async def _batch_allows(self, gate: BatchGate, action: Action) -> bool:
        """False after a wait for the batch's rates. A pause or a spent budget stops this task as if its run had."""
        held = self._held
        if held.run.stopped or self._batch_stop or self.state.status is Status.CANCELLED:
            return True
        found: Stop | float | None = await gate.hold()
        if found is None and isinstance(action, SendRequest):
            found = await gate.before_request(self.state, is_paced=not self._uses_batch_api)
        if isinstance(found, float):
            await self._join(held.store.clock.seconds_until(found))
            return False
        self._batch_stop = found
        return True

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
        if wait.until == math.inf:
            return await self._set_aside(wait)
        left = None if wait.until is None else wait.until - held.now()
        brief_wait = left is not None and left <= _LONGEST_WAIT_IN_SLOT_SECONDS
        if not self._busy and (not brief_wait or wait.reason is WaitReason.BACKGROUND):
            return await self._release_held(wait)
        if wait.until is not None and not self._busy:
            left = held.store.clock.seconds_until(wait.until)
        if left is None or (wait.may_take_days and wait.operation):
            left = min(left or _OPERATION_POLL_SECONDS, _OPERATION_POLL_SECONDS)
        await self._join(left)
        self._look_again()
        return None

    async def _set_aside(self, wait: Wait) -> Release | None:
        """The run has given up on a client or a tool that this task needs, and goes on with its other tasks."""
        held, code = self._held, SET_ASIDE[wait.reason]
        if self._busy:
            await self._join(None)
            return None
        step = steps.Released(code=code, **self._pause_behind(wait))
        if held.journal.only_woke and _what_holds(self._claimed_at) == _what_holds(step):
            held.journal.discard_staged()
        else:
            held.stage(step)
        due_at = held.now() + RETRY_OUTAGE_SECONDS if held.run.polls else self.state.created_at
        return await self._release(Release(Status.QUEUED, code, due_at))

    def _pause_behind(self, hold: Wait | Block) -> dict[str, Any]:
        if hold.reason is WaitReason.TOOL_PAUSED and hold.call:
            message = f"The tool {hold.call.tool} is paused, because it keeps timing out or raising."
            return {"paused": label(f"tool {hold.call.tool}"), "message": message}
        if hold.reason is WaitReason.CLIENT_PAUSED and (pause := self._held.observed.client_pause):
            return {"paused": label(pause.name), "message": brief(pause.message)}
        return {}

    async def _block(self, block: Block) -> Release | None:
        if not self._busy:
            return await self._release_held(block)
        await self._join(None)
        return None

    def _look_again(self) -> None:
        self._held.observed.operations.clear()
        self._held.observed.lookalikes.clear()
        self._held.observed.awaits_job = False

    async def _release_held(self, hold: Wait | Block) -> Release:
        held, step = self._held, steps.changed(_step_for(hold), **self._pause_behind(hold))
        if held.journal.only_woke and _what_holds(self._claimed_at) == _what_holds(step):
            held.journal.discard_staged()  # polling must not grow the log
        else:
            held.stage(step)
            if isinstance(hold, Block):
                self._family.blocked()
        watched = (hold.operation.id, hold.operation.version) if hold.operation else (None, None)
        if isinstance(hold, Block):
            wake_at = min(filter(None, (hold.until, hold.deadline)), default=None)
            return await self._release(Release(Status.BLOCKED, hold.reason, None, *watched)._replace(wake_at=wake_at))
        release = Release(Status.WAITING, hold.reason, hold.until, *watched)
        if hold.may_take_days:
            held.journal.also_watched = self._pending_detached()
            if hold.until and hold.until - held.now() > LONGEST_WAIT_IN_A_RUN_SECONDS:
                release = release._replace(due_at=None, wake_at=hold.until)
        return await self._release(release)

    def _pending_detached(self) -> dict[str, int]:
        """If the task has a detached call, whichever of its operations is delivered first moves it on."""
        calls, seen = self.state.open_calls.values(), self._held.observed.operations
        if not any(call.detached for call in calls):
            return {}
        return {each.id: each.version for call in calls if (each := seen.get(call.operation_id or ""))}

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
        held.stage(steps.Released(code=stop.code, message=brief(stop.message), paused=label(stop.paused)))
        due_at = action.until if isinstance(action, Wait) and action.operation is None else None
        due_at = None if isinstance(action, Wait) and action.reason in SET_ASIDE else due_at  # a new run tries at once
        return await self._release(Release(Status.QUEUED, stop.code, due_at or self.state.created_at))

    async def _release(self, release: Release) -> Release:
        state = self.state
        if state.status is Status.CANCELLED and state.halt:
            release = Release(Status.CANCELLED, due_at=release.due_at, finished_at=state.halt.at)
        await self._held.journal.commit(release=release)
        self._held.committed()
        return Release(Status.QUEUED, due_at=state.created_at) if self._held.journal.was_woken else release

    async def _reload(self) -> None:
        """A commit was refused because an operation had changed. Start again from the log, keeping results in hand."""
        held = self._held
        log = await held.store.read_async(lambda connection: read_log(connection, self.task_id))
        if log.row.token != held.journal.token:
            raise Lost
        held.journal = _journal(held.resources, held.prepared, held.journal.observer, log)
        self._look_again()
        await self._family.read_subject()
        held.observed.misfits.clear()  # a plan may have been among the steps that were lost
        for attempt, call in held.unlaunched.items():
            held.observed.running.discard(call.call_id)
            attempt.never_launch()
        held.unlaunched.clear()
        ended, held.unrecorded = held.unrecorded, {}
        held.launched.update(ended)
        for attempt in ended:
            started = attempt.operation
            current = await held.look(started.id) if started else None
            if started and current and (current.status, current.attempt) != (OperationStatus.STARTED, started.attempt):
                call = held.launched.pop(attempt)
                attempt.leave(recorded=False)
                if (end := attempt.reported) and end.awaiting and not current.unsettled:  # it was delivered early
                    held.write(outcomes.finished(held.state, held.state.calls[call.call_id], None, end, held.moment()))
            else:
                attempt.operation = current
        for attempt in ended:
            self._attempts.finish(attempt)

    def _leave_attempts(self) -> None:
        held = self._held
        for attempt in held.unlaunched:
            attempt.never_launch()
        for attempt in [*held.launched, *held.unrecorded]:
            attempt.leave(recorded=False)
        held.unlaunched, held.launched, held.unrecorded = {}, {}, {}


_WAITING_FOR = {
    WaitReason.BACKOFF: "Waiting before the next try.",
    WaitReason.SETTLE: "Waiting until the attempt that was cut off can no longer take effect.",
    WaitReason.OPERATION: "Waiting for another call's attempt at the same operation to be settled.",
    WaitReason.BACKGROUND: "Waiting for a background response.",
    WaitReason.JOB: "Waiting for a job in the provider's Batch API.",
    WaitReason.DELIVERY: "Waiting for the outcome to be delivered.",
    WaitReason.SLEEP: "Sleeping.",
    WaitReason.CHILD: "Waiting for the tasks that it started.",
}


def _step_for(hold: Wait | Block) -> steps.Waiting | steps.Blocked:
    call, operation = hold.call, hold.operation
    about: dict[str, Any] = outcomes.of_call(call) if call else {"tool": operation and operation.tool}
    if operation and (not call or hold.reason in (BlockReason.OUTCOME_UNKNOWN, WaitReason.DELIVERY)):
        about["operation_id"] = operation.id
    if isinstance(hold, Wait):
        return steps.Waiting(**about, reason=hold.reason, until=hold.until, message=_WAITING_FOR.get(hold.reason))
    if operation and hold.reason is BlockReason.LOOKALIKE:
        about["lookalike"] = operation.id
    elif operation and hold.reason is BlockReason.OUTCOME_UNKNOWN:
        about["attempt"] = operation.attempt
    return steps.Blocked(**about, reason=hold.reason, until=hold.until, message=brief(hold.message))


def _what_holds(step: Step | None) -> tuple[object, ...]:
    if isinstance(step, steps.Blocked):
        return step.reason, step.call_id, step.attempt, step.lookalike
    if isinstance(step, steps.Waiting):
        return step.reason, step.call_id, step.paused, step.until if step.reason is WaitReason.DELIVERY else None
    return (step.code, step.paused) if isinstance(step, steps.Released) else ()


def _journal(resources: Resources, prepared: PreparedAgent, observer: Observer, log: Log) -> Journal:
    state, stored = log.state(), log.all_steps()
    masker = Masker.knowing(stored, sensitive_fields(prepared.agent), prepared.agent.masks)
    journal = Journal(resources.store, state, log.row.token, masker, observer, resources.on_woken)
    journal.salt, journal.earlier = log.row.salt, EarlierSteps(masker, log.task_ids, stored) if masker else None
    return journal
