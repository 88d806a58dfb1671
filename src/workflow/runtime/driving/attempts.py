"""Starts a task's attempts, and records their ends."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from workflow.common.clock import Timer
from workflow.common.codes import TOOL_PAUSED
from workflow.common.errors import DatabaseError, InputError
from workflow.common.text import dumps
from workflow.common.threads import tool_threads
from workflow.definition.context import ToolContext
from workflow.definition.tool import Tool
from workflow.features.restores import careful
from workflow.features.undo.storage import Reliance
from workflow.ledger.attempt import RunningAttempt, Work
from workflow.ledger.operation import Refused, Undo, must, transition
from workflow.loop import outcomes
from workflow.loop.actions import Attempt
from workflow.loop.decide import decide
from workflow.loop.state import Call
from workflow.runtime.driving.family import Family
from workflow.runtime.driving.held_task import HeldTask
from workflow.runtime.driving.hooks import Hooks
from workflow.runtime.runs import Stop
from workflow.store.appends import Opening

logger = logging.getLogger("workflow")

_NO_THREAD_SECONDS = 0.05
_TRIAL_WAIT_IN_SLOT_SECONDS, _SLOW_TRIAL_PAUSE_SECONDS = 1.0, 5.0


class TaskAttempts:
    def __init__(self, held: HeldTask, hooks: Hooks, family: Family) -> None:
        self._held, self._hooks, self._family = held, hooks, family

    async def start(self, attempt: Attempt) -> None:
        """Returns without starting it if anything stands in its way. `decide` then says what comes next."""
        held, call, tool = self._held, attempt.call, self._hooks.tools[attempt.tool.name]
        if held.run.many and not call.failures and await self._waited_for_trial(tool):
            return
        arguments, started = self._hooks.arguments(tool, call), False
        if tool.child and call.step.undoes:  # each of its undos has guards of its own
            await self._family.start_child(attempt, tool.child, "")
            return
        release, waited = await self._take_permits(tool, is_first=not call.failures)
        try:
            if await self._hooks.is_outdated(tool, call) or not await self._hooks.is_authorized(tool, call, arguments):
                return
            if attempt.ask_approval and (why := await self._hooks.why_approval(tool, call, arguments)):
                held.observed.needs_approval[call.call_id] = why
                return
            # Time has passed: the run may have stopped, or the window or the deadline may have closed.
            if (waited or tool.ask_source or tool.authorize or attempt.ask_approval) and not self._is_still_next(
                attempt
            ):
                return
            if tool.child:
                await self._family.start_child(attempt, tool.child, arguments["input"])
            else:
                started = await self._start(attempt, tool, arguments, release)
        finally:
            if not started:
                release()

    def finish(self, running: RunningAttempt) -> None:
        """Stage an attempt's end."""
        held, end = self._held, running.reported
        if running not in held.launched or end is None:
            return
        state = held.state
        call = held.unrecorded[running] = state.calls[held.launched.pop(running).call_id]
        held.observed.running.discard(call.call_id)
        # A transactional tool has committed its operation's success itself.
        operation = None if running.is_transactional and end.data is not None else running.operation
        held.observed.operations.pop(call.operation_id or "", None)
        held.write(outcomes.finished(state, call, operation, end, held.moment()))

    async def _start(
        self, attempt: Attempt, tool: Tool, arguments: dict[str, Any], release: Callable[[], None]
    ) -> bool:
        held, call, now = self._held, attempt.call, self._held.moment()
        before = attempt.operation or held.new_operations.get(call.operation_id or "")
        sensitive = dumps(sorted(tool.sensitive)) if tool.sensitive else None
        if attempt.doubt and before:
            held.observed.just_planned.discard(call.call_id)
            self._mark_undone(call)
            held.write(careful.doubted(held.state, attempt, attempt.doubt, before, sensitive, now))
            return False
        opened = outcomes.started(
            held.state, attempt, before, held.journal.worker, secrets.token_hex(4), sensitive, now
        )
        if isinstance(opened, Refused):
            return False
        # The thread comes first. Once the start is stored, a tool that never ran would be unknown.
        if not (tool.is_async or tool_threads.reserve()):
            await held.commit_news()
            await held.next_news(_NO_THREAD_SECONDS)
            return False
        step, operation = opened
        key = operation.idempotency_key if operation else None
        context = self._hooks.context(held.state, call, step.attempt, key, attempt.policy.timeout)
        mask = partial(held.journal.masker.result, tool.name)
        work = Work(tool.name, partial(_enter, tool, context, arguments), tool.is_async, mask)

        first = not call.failures
        trial = first and held.resources.breakers.trial_permit(tool.name) is not None

        def on_end(ended: RunningAttempt) -> None:
            if held.run.many:  # before the next trial has its permit
                self._tell_breaker(ended, first=first, trial=trial)
            release()
            held.post(lambda: self.finish(ended))

        running = RunningAttempt(held.resources.attempts, work, Timer(now, attempt.policy.timeout), operation, on_end)
        held.observed.just_planned.discard(call.call_id)
        self._mark_undone(call)
        if operation is None:
            held.stage(step)
            held.unlaunched[running] = call  # reads that are next together start with one commit
        elif await self._commit_start(running, Opening(step, operation, attempt.unless_lookalike)):
            held.launch(running, call)
        else:
            held.observed.operations.pop(operation.id, None)
            return False
        held.observed.running.add(call.call_id)
        return True

    def _tell_breaker(self, running: RunningAttempt, *, first: bool, trial: bool) -> None:
        held, end = self._held, running.reported
        if end and held.resources.breakers.ended(
            running.name, held.state.task_id, end.outcome, held.now(), first=first, trial=trial
        ):
            message = (
                f"The tool {running.name} keeps timing out or raising. See why: workflow show {held.state.task_id}"
            )
            if held.run.standing:  # the breaker goes on with its trials
                logger.warning("%s", message)
            else:
                held.run.tools_down[running.name] = math.inf
                held.run.held_up(Stop(TOOL_PAUSED, message, f"tool {running.name}"), held.now(), held.state.agent)

    def _mark_undone(self, call: Call) -> None:
        """Stages the change that an undo's start makes to the operation that it undoes."""
        held = self._held
        if call.plan and call.plan.undoes and not call.in_doubt:
            target = held.observed.operations.pop(call.plan.undoes)
            if target is None:
                raise RuntimeError(f"Call {call.call_id} has nothing to undo")
            marked = must(transition(target, Undo(call.operation_id or ""), held.moment()))
            held.journal.reliances.append(Reliance(held.state.task_id, target, marked, bool(call.step.undoes)))

    async def _commit_start(self, running: RunningAttempt, opening: Opening) -> bool:
        """If we die inside the tool, this row is the only sign that money may have moved."""
        stored = False
        try:
            stored = await self._held.commit(opening)
        except (DatabaseError, InputError):  # the latter from a closed engine
            running.abandon()
            raise
        finally:
            if not stored:
                running.discard()
        return stored

    async def _waited_for_trial(self, tool: Tool) -> bool:
        """A trial of a tool that hangs takes its whole timeout, and those behind it must not fill the slots."""
        held, breakers = self._held, self._held.resources.breakers
        if (permit := breakers.trial_permit(tool.name)) is None or not permit.locked():
            return False
        await held.commit_news()
        try:
            async with asyncio.timeout(_TRIAL_WAIT_IN_SLOT_SECONDS), permit:
                pass
        except TimeoutError:
            breakers.paused_until[tool.name] = held.now() + _SLOW_TRIAL_PAUSE_SECONDS
        return True

    async def _take_permits(self, tool: Tool, *, is_first: bool) -> tuple[Callable[[], None], bool]:
        """What an attempt needs before its start is written. Returns how to give it back, and whether we waited."""
        held = self._held
        task_id, gate, caps = held.state.task_id, held.resources.gate, held.resources.caps(tool)
        trial = held.resources.breakers.trial_permit(tool.name) if held.run.many and is_first else None
        caps = [trial, *caps] if trial else caps
        waited = not gate.is_open_to(task_id) or any(cap.locked() for cap in caps)
        if waited:
            await held.commit()
        await gate.enter(task_id)
        taken: list[Callable[[], None]] = [lambda: gate.leave(task_id)]

        def release() -> None:
            while taken:
                taken.pop()()

        try:
            for cap in caps:
                await cap.acquire()
                taken.append(cap.release)
                if cap is trial and not held.resources.breakers.trial_permit(tool.name):
                    taken.pop()()  # the trial that we waited for went well
        except BaseException:
            release()
            raise
        return release, waited

    def _is_still_next(self, attempt: Attempt) -> bool:
        held = self._held
        action = decide(held.state, held.moment(), held.observed)
        return isinstance(action, Attempt) and action.call is attempt.call and not held.run.stopped


def _enter(tool: Tool, context: ToolContext, arguments: dict[str, Any], connection: Any) -> Any:
    if not tool.takes_context:
        return tool.function(**arguments)
    return tool.function(context if connection is None else replace(context, connection=connection), **arguments)
