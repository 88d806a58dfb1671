"""Carries out the actions of a task's calls: planning, checking, starting, replaying and reconciling."""

import secrets
from collections.abc import Callable
from typing import Any

from workflow.core.codes import TOOL_PAUSED, BlockReason, CallError, Verdict, WaitReason
from workflow.core.errors import DatabaseError, InputError
from workflow.core.text import Json, dumps
from workflow.core.usercode import call_hook, trace_of
from workflow.definition.context import Applied, NotApplied, ToolContext
from workflow.definition.tool import Tool
from workflow.ledger.attempt import RunningAttempt
from workflow.ledger.operation import BY_RECONCILER, Operation, OperationStatus
from workflow.ledger.policy import Effect, Policy
from workflow.ledger.results import finished_result_json
from workflow.log.steps import Kind, Step
from workflow.loop import outcomes
from workflow.loop.actions import Attempt, Block, Wait, Write
from workflow.loop.decide import decide
from workflow.loop.state import Call
from workflow.runtime.driving.held_task import HeldTask
from workflow.runtime.runs import Stop
from workflow.runtime.tracing.logs import logging_ids

# A short timeout on a tool says nothing about how long a look-up beside it takes.
_MIN_HOOK_SECONDS = 30.0


def tool_for(tool: Tool | None, call: Call) -> tuple[Tool, dict[str, Any]] | Block:
    """Today's tool and its arguments for a planned call, or why they no longer fit what was stored."""
    if tool is None:
        return Block(BlockReason.TOOL_CHANGED, f"The agent no longer has the tool {call.tool}. Restore it.", call)
    stored, today = call.policy.effect if call.policy else None, tool.policy.effect
    # A call stored as a write assumes the least, so it is safe whatever the tool has come to promise.
    if stored is not today and (stored is not Effect.WRITE or today is Effect.TRANSACTIONAL):
        message = f"The call was stored with the effect {stored}, but {call.tool} is now {today}. Restore that."
        return Block(BlockReason.TOOL_CHANGED, message, call)
    try:
        return tool, tool.parse(call.arguments)
    except ValueError as error:
        return Block(BlockReason.TOOL_CHANGED, f"The stored arguments no longer fit {call.tool}: {error}", call)


class Calls:
    def __init__(self, held: HeldTask) -> None:
        self._held = held
        self._tools = held.prepared.agent.tools

    async def plan(self, call: Call) -> None:
        held, tool = self._held, self._tools.get(call.tool)
        if tool is None:
            if not call.step.fact("undeclared"):
                self._fitting(call)
            else:
                self._refuse(call, CallError.UNKNOWN_TOOL, f"There is no such tool. Use one of: {list(self._tools)}")
            return
        policy = tool.policy
        facts: Json = {"timeout": policy.timeout, "settle": policy.settle, "attempts": policy.max_attempts}
        step = outcomes.call_step(Kind.TOOL_PLANNED, call, policy.effect)
        try:
            arguments = tool.parse(call.arguments)
            if policy.effect is not Effect.READ:
                key = await self._key(tool, tool.key_function, call, arguments) if tool.key_function else None
                state = held.state
                identity = tool.identify(
                    arguments, tenant=state.tenant, task_id=state.task_id, call_id=call.call_id, key=key
                )
                step.operation_id, facts["digest"] = identity.operation_id, identity.digest
                step.content = None if identity.key is None else dumps(identity.key)
        except _KeyFailed as failure:
            self._refuse(call, CallError.TOOL_EXECUTION_FAILED, "The tool failed and did nothing.", str(failure))
            return
        except ValueError as error:
            self._refuse(call, CallError.INVALID_ARGUMENTS, str(error))
            return
        step.facts = facts | {"window": policy.window} if policy.window else facts
        held.stage(step)

    async def attempt(self, call: Call, operation: Operation | None) -> None:
        if (fitting := self._fitting(call)) is None or self._is_paused(call):
            return
        tool, arguments = fitting
        release, waited = await self._take_permits(tool)
        try:
            checked = tool.authorize is not None or bool(tool.approval)
            if checked and not await self._is_cleared(tool, call, arguments):
                release()
                return
            # Time has passed: the run may have stopped, or the window or the deadline may have closed.
            if (waited or checked) and not self._is_still_next(call):
                release()
                return
            await self._start(tool, call, arguments, operation, release)
        except BaseException:
            release()
            raise

    async def replay(self, call: Call, operation: Operation) -> None:
        if (fitting := self._fitting(call)) and await self._is_authorized(fitting[0], call, fitting[1]):
            self._held.stage(outcomes.replay(self._held.state, call, operation))

    async def reconcile(self, call: Call, operation: Operation) -> None:
        held, tool = self._held, self._tools.get(call.tool)
        if tool and tool.reconcile is None:
            message = f"{call.tool} was cut off, so nobody knows whether it took effect. It has no reconciler."
            held.observed.obstacles[call.call_id] = Block(BlockReason.OUTCOME_UNKNOWN, message, call, operation)
            return
        if (fitting := self._fitting(call, operation)) is None or tool is None or tool.reconcile is None:
            return
        async with held.user_code():
            # Read now, since whether an answer counts depends on how things stood when the question was put.
            current = await held.look(operation.id)
            if current is None or current.version != operation.version:
                return
            asked_at = held.now()
            try:
                self._probe("before the reconciler", tool)
                answer = await self._hook(tool, tool.reconcile, call, fitting[1])
                self._probe("after the reconciler", tool)
                if not isinstance(answer, Applied | NotApplied):
                    raise TypeError(f"A reconciler returns Applied or NotApplied, not {type(answer).__name__}")
                data = finished_result_json(answer.result)[0] if isinstance(answer, Applied) else None
            except Exception as error:
                step = outcomes.verdict_step(call, Verdict.NO_ANSWER, BY_RECONCILER)
                step.trace = trace_of(error)
                held.stage(step)
                return
        held.record(outcomes.reconciled(held.state, call, current, data, asked_at=asked_at, now=held.now()))

    def finish(self, attempt: RunningAttempt) -> None:
        """Stage an attempt's end."""
        held, result = self._held, attempt.reported
        if attempt not in held.launched or result is None:
            return
        call = held.state.calls[attempt.context.call_id]
        held.launched.discard(attempt)
        held.observed.running.discard(call.call_id)
        held.unrecorded.append(attempt)
        breaker = held.resources.breakers[call.tool]
        first = not call.failures
        if held.run.many and breaker.ended(held.state.task_id, result.outcome, held.now(), first_attempt=first):
            message = f"The tool {call.tool} keeps timing out or raising. See why: workflow show {held.state.task_id}"
            held.run.stop(Stop(TOOL_PAUSED, message))
        # A transactional tool has committed its operation's success itself.
        operation = None if attempt.is_transactional and result.data is not None else attempt.operation
        held.observed.operations.pop(call.operation_id or "", None)
        held.record(outcomes.finished(held.state, call, operation, result, held.now()))

    async def _start(
        self, tool: Tool, call: Call, arguments: dict[str, Any], previous: Operation | None, release: Callable[[], None]
    ) -> None:
        held, policy = self._held, _policy(call)
        number = (previous.attempt if previous else call.attempt) + 1
        context = self._context(call, number, policy.timeout)
        step = outcomes.call_step(Kind.TOOL_STARTED, call)
        step.attempt, step.facts = number, {"deadline": round(context.deadline, 3)}
        operation = self._started(tool, call, context).following(previous) if call.operation_id else None

        def on_end(attempt: RunningAttempt) -> None:
            release()
            held.post(lambda: self.finish(attempt))

        attempt = RunningAttempt(held.resources, tool, context, arguments, operation, held.journal.masker, on_end)
        if held.run.many and not call.failures:
            held.resources.breakers[call.tool].started(context.task_id, held.now())
        if operation is None:
            held.stage(step)
            held.unlaunched.append(attempt)  # reads that are next together start with one commit
        else:
            try:
                # Commit first. If we die inside the tool, this row is the only sign that money may have moved.
                started = await held.commit(start=(step, operation))
            except (DatabaseError, InputError):  # the latter from a closed engine
                attempt.abandon()
                raise
            if not started:
                release()
                await held.look(operation.id)
                return
            held.launch(attempt)
        held.observed.running.add(call.call_id)

    def _started(self, tool: Tool, call: Call, context: ToolContext) -> Operation:
        held, policy, plan = self._held, _policy(call), call.plan or call.step
        # A start that was never stored shares its number with the next one.
        thread = f"{context.attempt}.{secrets.token_hex(4)}:{held.journal.worker}"
        return Operation(
            id=context.operation_id or "",
            version=1,
            tenant=context.tenant,
            tool=call.tool,
            key=_key_text(plan),
            effect=policy.effect,
            digest=plan.fact("digest"),
            sensitive=dumps(sorted(tool.sensitive)) if tool.sensitive else None,
            status=OperationStatus.STARTED,
            attempt=context.attempt,
            task_id=context.task_id,
            call_id=call.call_id,
            # The database itself keeps a transactional tool from committing late, so nobody need wait for its thread.
            threads="" if policy.effect is Effect.TRANSACTIONAL else thread,
            started_at=context.deadline - policy.timeout,
            quiet_at=context.deadline + policy.settle,
        )

    async def _take_permits(self, tool: Tool) -> tuple[Callable[[], None], bool]:
        """What an attempt needs before its start is written. Returns how to give it back, and whether we waited."""
        held = self._held
        task_id, gate, caps = held.state.task_id, held.resources.gate, held.resources.caps(tool)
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
        except BaseException:
            release()
            raise
        return release, waited

    def _is_paused(self, call: Call) -> bool:
        held = self._held
        until = held.run.many and not call.failures and held.resources.breakers[call.tool].paused_until(held.now())
        if until:
            held.observed.obstacles[call.call_id] = Wait(WaitReason.TOOL_PAUSED, until, call)
        return bool(until)

    def _is_still_next(self, call: Call) -> bool:
        held = self._held
        action = decide(held.state, held.now(), held.observed)
        return isinstance(action, Attempt) and action.call is call and not (held.run.stopped or self._is_paused(call))

    async def _is_cleared(self, tool: Tool, call: Call, arguments: dict[str, Any]) -> bool:
        held = self._held
        wants_approval = bool(tool.approval) and call.approved is None and not call.attempt
        if wants_approval and call.operation_id and call.operation_id not in held.observed.operations:
            await held.look(call.operation_id)  # nobody is asked to approve a mere replay
            return False
        if not await self._is_authorized(tool, call, arguments):
            return False
        message = f"{call.tool} needs approval."
        if wants_approval and callable(tool.approval):
            await held.commit()
            try:
                wants_approval = await self._hook(tool, tool.approval, call, arguments) is not False
            except Exception as error:  # when the rule cannot say, a person does
                message = f"{call.tool} needs approval, because its approval function raised {type(error).__name__}."
        if wants_approval:
            held.observed.obstacles[call.call_id] = Block(BlockReason.APPROVAL, message, call)
        return not wants_approval

    async def _is_authorized(self, tool: Tool, call: Call, arguments: dict[str, Any]) -> bool:
        if tool.authorize is None:
            return True
        held, message, trace = self._held, "This call is not allowed.", None
        async with held.user_code():
            try:
                allowed = await self._hook(tool, tool.authorize, call, arguments)
                if allowed is True:
                    return True
                if allowed:  # such as (False, "why"), which is truthy
                    raise TypeError(f"authorize returns True or False, not {type(allowed).__name__}")
            except Exception as error:
                message, trace = "It could not be checked whether this call is allowed.", trace_of(error)
        if call.in_doubt:
            # A denial speaks for this attempt only. The earlier one is still unknown.
            step = outcomes.call_step(Kind.TOOL_DENIED, call)
            step.trace = trace
            held.stage(step)
        else:
            self._refuse(call, CallError.NOT_AUTHORIZED, message, trace)
        return False

    async def _key(self, tool: Tool, function: Callable[..., Any], call: Call, arguments: dict[str, Any]) -> Any:
        async with self._held.user_code():
            try:
                return await self._hook(tool, function, call, arguments)
            except Exception as error:
                raise _KeyFailed(trace_of(error)) from error

    async def _hook(self, tool: Tool, function: Callable[..., Any], call: Call, arguments: dict[str, Any]) -> Any:
        seconds = max(tool.policy.timeout, _MIN_HOOK_SECONDS)
        number = call.attempt if function is tool.reconcile else self._next_attempt(call)
        with logging_ids(self._held.state.task_id, call.call_id, call.operation_id):
            return await call_hook(seconds, function, self._context(call, number, seconds), **arguments)

    def _next_attempt(self, call: Call) -> int:
        operation = self._held.observed.operations.get(call.operation_id or "")
        return (operation.attempt if operation else call.attempt) + 1

    def _context(self, call: Call, attempt: int, timeout: float) -> ToolContext:
        held, operation_id = self._held, call.operation_id
        state = held.state
        key = operation_id and f"{operation_id}-{call.first_attempt or attempt}"
        context = dict(state.submission.get("context") or {})
        deadline = held.now() + timeout
        return ToolContext(
            state.task_id, call.call_id, operation_id, key, attempt, deadline, state.tenant, context, held.prepared.deps
        )

    def _fitting(self, call: Call, operation: Operation | None = None) -> tuple[Tool, dict[str, Any]] | None:
        found = tool_for(self._tools.get(call.tool), call)
        if not isinstance(found, Block):
            return found
        operation = operation or (
            self._held.observed.operations.get(call.operation_id or "") if call.in_doubt else None
        )
        self._held.observed.obstacles[call.call_id] = Block(found.reason, found.message, call, operation)
        return None

    def _refuse(self, call: Call, code: CallError, message: str, trace: str | None = None) -> None:
        step = outcomes.refusal(self._held.state, call, code, message)
        step.trace = trace
        self._held.record(Write([step]))

    def _probe(self, point: str, tool: Tool) -> None:
        if self._held.store.probe:
            self._held.store.probe(f"{point} of {tool.name}")


class _KeyFailed(Exception):
    pass


def _policy(call: Call) -> Policy:
    if call.policy is None:
        raise RuntimeError(f"Call {call.call_id} has no plan")
    return call.policy


def _key_text(plan: Step) -> str | None:
    """A plain string is shown bare, so that `WHERE key = '42'` finds it."""
    shown = plan.masked or plan.content
    return shown[1:-1] if shown and shown.startswith('"') and "\\" not in shown else shown
