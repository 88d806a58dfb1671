"""Everything that is asked of a tool beside running it: its key, its authorizer, its approval rule, its reconciler."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from workflow.common.codes import CallError, Verdict
from workflow.common.text import dumps, loads
from workflow.common.usercode import call_hook, trace_of
from workflow.definition.context import Applied, NotApplied, ToolContext, Undoing
from workflow.definition.tool import Tool
from workflow.features.threads.follow_ups import is_unclaimed
from workflow.features.tracing.logs import logging_ids
from workflow.features.undo.storage import latest_generation
from workflow.ledger.identity import NO_LIKENESS, Identity, generation_id, undo_id
from workflow.ledger.operation import ANY_ARGUMENTS, Awaiting, Operation, Result
from workflow.ledger.policy import Effect
from workflow.ledger.results import finished_result_json
from workflow.ledger.waits import Pending
from workflow.log import steps
from workflow.loop import outcomes
from workflow.loop.actions import Plan, Reconcile, Replay
from workflow.loop.redo import REDO, earlier_operation, place_in_row
from workflow.loop.state import Call, State
from workflow.runtime.driving.held_task import HeldTask
from workflow.store.first_calls import read_first_call
from workflow.store.tasks import read_log


class Hooks:
    def __init__(self, held: HeldTask) -> None:
        self._held, self.tools = held, held.prepared.agent.runnable
        self._parsed: dict[str, dict[str, Any]] = {}

    def arguments(self, tool: Tool, call: Call) -> dict[str, Any]:
        """Each use gets values of its own, since user code may change them."""
        if tool.task_parameter:
            return {tool.task_parameter: self._held.subject}
        return self._parsed.pop(call.call_id, None) or tool.parse(call.arguments)

    def context(self, state: State, call: Call, attempt: int, key: str | None, timeout: float) -> ToolContext:
        given, held = dict(state.submission.get("context") or {}), self._held
        target = held.observed.operations.get(call.plan.undoes or "") if call.plan else None
        undoing = target and Undoing(target.id, loads(target.data or "null"))
        ids = (state.task_id, call.call_id, call.operation_id, key)
        return ToolContext(*ids, attempt, held.now() + timeout, state.tenant, given, held.prepared.deps, None, undoing)

    async def plan(self, plan: Plan) -> None:
        held, call, tool = self._held, plan.call, self.tools[plan.tool.name]
        try:
            arguments = tool.parse(call.arguments)
            if not call.attempt:
                await self._derive_operation(plan, tool, arguments)
        except ValueError as error:
            if call.plan is None and call.edit is None:  # a bad edit goes back to the person
                self._refuse(call, CallError.INVALID_ARGUMENTS, str(error))
            held.observed.misfits[call.call_id] = str(error)
        except _KeyFailed as failure:
            self._refuse(call, CallError.TOOL_EXECUTION_FAILED, "The tool failed and did nothing.", str(failure))
        else:
            held.observed.misfits[call.call_id] = None
            if not tool.key_function:
                self._parsed[call.call_id] = arguments

    async def _derive_operation(self, plan: Plan, tool: Tool, arguments: dict[str, Any]) -> None:
        held, call, policy = self._held, plan.call, tool.policy
        fields = outcomes.of_call(call) | policy._asdict()
        fields["child"] = tool.child is not None
        if policy.effect is Effect.READ:
            fields["operation_id"] = None
        elif plan.keeps_operation and (stored := call.plan) and _is_recorded_as(stored, tool):
            fields |= {
                "digest": tool.identifier.digest(arguments, self._salt(tool)),
                "content": stored.content,
                "recorded_as": stored.recorded_as,
                **{name: getattr(stored, name) for name in ("undoes", "generation", "first_id")},
            }
        else:
            identity = await self._identify(tool, call, arguments)
            # An undo has no row among the keyed tools, and goes by the key of the tool that it undoes.
            if registered := held.resources.deploys.registered.get((held.state.agent, (tool.undoes or tool).operation)):
                held.journal.keyed_by.add(registered)
                identity = _as_planned(tool, call.plan, identity, registered.accepted_at or 0.0)
            if tool.undoes:
                fields["undoes"] = call.step.undoes or await self._standing(identity.operation_id)
                identity = replace(identity, operation_id=undo_id(fields["undoes"]), likeness=NO_LIKENESS)
            elif later := await self._later_generation(plan, identity.operation_id):
                fields["first_id"], fields["generation"] = later if later[1] else (None, 0)
                identity = replace(identity, operation_id=generation_id(*later))
            elif made := earlier_operation(
                held.state,
                call,
                tool.operation,
                identity.operation_id,
                scoped=tool.scope is not None or await self._is_keyed_by_the_redo(tool, call),
                is_same=partial(tool.identifier.same_arguments, arguments),
            ):
                identity = replace(identity, operation_id=made)
            new = Operation(identity.operation_id, held.state.tenant, tool.operation, identity.likeness)
            held.new_operations[new.id] = new
            # What was seen of it before says nothing of its lookalikes, which only its likeness can find.
            held.observed.operations.pop(new.id, None)
            held.observed.just_planned.add(call.call_id)
            fields |= {"operation_id": new.id, "digest": identity.digest}
            fields["content"] = None if identity.key is None else dumps(identity.key)
            fields["recorded_as"] = None if tool.operation == call.tool else tool.operation
        step, before = steps.ToolPlanned(**fields), call.plan
        if before is None or _identity_of(before) != _identity_of(step):
            held.stage(step)

    async def _identify(self, tool: Tool, call: Call, arguments: dict[str, Any]) -> Identity:
        state, key = self._held.state, await self._key(tool, call, arguments)
        whose: dict[str, Any] = {"tenant": state.tenant, "task_id": state.task_id, "call_id": call.call_id, "key": key}
        identity = tool.identifier.identify(arguments, **whose, salt=self._salt(tool))
        if tool.undoes:  # its id is for now that of its key's first operation
            first = tool.undoes.identifier.identify(arguments, **whose, salt=self._salt(tool.undoes))
            return replace(identity, operation_id=first.operation_id)

        earlier = await self._asked_again(tool, call, arguments, key)
        return replace(identity, operation_id=earlier) if earlier else identity

    async def _asked_again(self, tool: Tool, call: Call, arguments: dict[str, Any], key: Any) -> str | None:
        """The operation in `left_unknown` that the call stands for.

        A key function that reads `ctx.task_id` or `ctx.call_id` confines its operation as that scope does.
        """
        state, keys_elsewhere = self._held.state, self._held.observed.keys_elsewhere
        keys_elsewhere.pop(call.call_id, None)
        for id, (task_id, made) in state.left_unknown.items():
            if made.recorded_as != tool.operation:
                continue
            in_that_task = await self._key(tool, call, arguments, task_id=task_id)
            in_that_call = await self._key(tool, call, arguments, task_id=task_id, call_id=made.call_id)
            if not (tool.scope or in_that_call != key):
                continue
            whose: dict[str, Any] = {"tenant": state.tenant, "task_id": task_id, "call_id": made.call_id}
            salts = self._salt(tool), None  # the task had this one's, or none
            there = [tool.identifier.identify(arguments, **whose, key=in_that_call, salt=salt) for salt in salts]
            if in_that_call != key:
                keys_elsewhere.setdefault(call.call_id, {})[id] = loads(dumps(there[0].key))
            first_id = (made.plan and made.plan.first_id) or made.operation_id
            if tool.has_key and all(each.operation_id != first_id for each in there):
                continue
            is_per_call = tool.scope == "call" or in_that_call != in_that_task
            if (is_per_call or not tool.has_key) and not tool.identifier.same_arguments(arguments, made.arguments):
                continue
            if not is_per_call or is_unclaimed(state, call, id):
                return id
        return None

    async def _key(self, tool: Tool, call: Call, arguments: dict[str, Any], **instead: Any) -> Any:
        if tool.key_function is None:
            return None
        async with self._held.user_code():
            try:
                return await self._ask(tool, tool.key_function, call, arguments, **instead)
            except Exception as error:
                raise _KeyFailed(trace_of(error)) from error

    async def _is_keyed_by_the_redo(self, tool: Tool, call: Call) -> bool:
        """Whether this is a redo, and the key function would have given the row's first task another key."""
        state = self._held.state
        if tool.key_function is None or REDO not in state.submission:
            return False
        elsewhere = {"task_id": place_in_row(state.task_id)[0], "call_id": f"{call.call_id}_"}
        here, there = [await self._key(tool, call, tool.parse(call.arguments), **ids) for ids in ({}, elsewhere)]
        return bool(here != there)

    async def _standing(self, first_id: str) -> str:
        """The operation that an undo with this key is for."""
        await self._held.commit_news()
        latest = partial(latest_generation, first_id=first_id, unless_failed=True)
        return generation_id(first_id, await self._held.store.read_async(latest))

    async def _later_generation(self, plan: Plan, derived: str) -> tuple[str, int] | None:
        """The key's first id and its present generation, if one of its operations is known to have been undone."""
        stored = plan.call.plan
        if stored is None or not (stored.generation or plan.is_undone):
            return None
        is_same_key = stored.first_id is not None and derived in (stored.first_id, stored.operation_id)
        first_id = stored.first_id if stored.first_id and is_same_key else derived
        latest = await self._held.store.read_async(partial(latest_generation, first_id=first_id))
        if plan.is_undone and generation_id(first_id, latest) == stored.operation_id:
            return first_id, latest + 1
        return first_id, max(latest, stored.generation if is_same_key else 0)

    def _salt(self, tool: Tool) -> str | None:
        return self._held.resources.deploys.salt_of(tool, self._held.journal.salt)

    async def replay(self, replay: Replay) -> None:
        call, tool = replay.call, self.tools[replay.tool.name]
        arguments = self.arguments(tool, call)
        held, operation = self._held, replay.operation
        left_out = frozenset(loads(operation.sensitive or "[]"))
        # The engine's undo wants nothing but that the operation is undone.
        same = (
            bool(call.step.undoes)
            or operation.digest == ANY_ARGUMENTS
            or tool.identifier.has_digest(arguments, operation.digest, self._salt(tool), left_out)
        )
        if same and not call.step.undoes and (left_out or held.journal.masker):
            first = await held.store.read_async(lambda connection: read_first_call(connection, operation))
            # Once they are erased, the sensitive arguments can no longer be told from any others.
            if left_out and first.arguments:
                same = first.arguments == call.arguments or tool.identifier.same_arguments(arguments, first.arguments)
            if first.masked_result and operation.data:
                held.journal.masker.learn_hidden(operation.data, first.masked_result)
        if await self.is_authorized(tool, call, arguments):
            self._held.write(outcomes.replay(self._held.state, call, replay.operation, same_arguments=same))

    async def reconcile(self, reconcile: Reconcile) -> None:
        held, call, tool = self._held, reconcile.call, self.tools[reconcile.tool.name]
        owner = held.state
        if not call.in_doubt:
            # The reconciler is asked about the call that made the attempt, with that call's arguments and context.
            task_id = reconcile.operation.task_id
            owner = (await held.store.read_async(lambda connection: read_log(connection, task_id))).state()
        async with held.user_code():
            # Read now, since whether an answer counts depends on how things stood when the question was put.
            operation = await held.look(reconcile.operation.id)
            if operation is None or operation.version != reconcile.operation.version:
                return
            asked_at = held.moment()
            try:
                found = await self._ask_reconciler(tool, owner, operation)
            except Exception as error:
                held.write(outcomes.inconclusive(call, operation, Verdict.NO_ANSWER, trace_of(error)))
                return
        held.write(outcomes.reconciled(held.state, call, operation, found, asked_at=asked_at, now=held.moment()))

    async def _ask_reconciler(self, tool: Tool, owner: State, operation: Operation) -> Result | Awaiting | None:
        call, probe = owner.calls[operation.call_id or ""], self._held.store.probe
        context = self.context(owner, call, operation.attempt, operation.idempotency_key, tool.hook_seconds)
        arguments = {tool.task_parameter: self._held.subject} if tool.task_parameter else tool.parse(call.arguments)
        if probe:
            probe(f"before the reconciler of {tool.name}")
        with logging_ids(owner.task_id, call.call_id, operation.id):
            answer = await call_hook(tool.hook_seconds, tool.reconcile or _none, context, **arguments)
        if probe:
            probe(f"after the reconciler of {tool.name}")
        if isinstance(answer, NotApplied):
            return None
        if isinstance(answer, Pending):
            return answer.awaiting(self._held.now())
        if not isinstance(answer, Applied):
            raise TypeError(f"A reconciler returns Applied, NotApplied or Pending, not {type(answer).__name__}")
        data = finished_result_json(answer.result, tool.name)[0]
        return Result(json=data, masked=self._held.journal.masker.result(tool.name, data))

    async def is_outdated(self, tool: Tool, call: Call) -> bool:
        """If it is, `decide` blocks the task."""
        if tool.ask_source is None:
            return False
        async with self._held.user_code():
            try:
                tool.outdated = await call_hook(tool.hook_seconds, tool.ask_source)
            except Exception:
                return False  # the attempt meets the same fault, and reports it
        self._held.observed.misfits[call.call_id] = tool.outdated
        return tool.outdated is not None

    async def why_approval(self, tool: Tool, call: Call, arguments: dict[str, Any]) -> str | None:
        """None if this call needs no person."""
        if callable(tool.approval):
            await self._held.commit()
            try:
                if await self._ask(tool, tool.approval, call, arguments) is False:
                    return None
            except Exception as error:  # when the rule cannot say, a person does
                return f"{call.tool} needs approval, because its approval function raised {type(error).__name__}."
        return f"{call.tool} needs approval."

    async def is_authorized(self, tool: Tool, call: Call, arguments: dict[str, Any]) -> bool:
        """If it is not, the refusal is staged."""
        if tool.authorize is None:
            return True
        held, message, trace = self._held, "This call is not allowed.", None
        async with held.user_code():
            try:
                allowed = await self._ask(tool, tool.authorize, call, arguments)
                if allowed is True:
                    return True
                if allowed:  # such as (False, "why"), which is truthy
                    raise TypeError(f"authorize returns True or False, not {type(allowed).__name__}")
            except Exception as error:
                message, trace = "It could not be checked whether this call is allowed.", trace_of(error)
        if call.in_doubt:
            # A denial speaks for this attempt only. The earlier one is still unknown.
            held.stage(steps.ToolDenied(**outcomes.of_call(call), trace=trace))
        else:
            self._refuse(call, CallError.NOT_AUTHORIZED, message, trace)
        return False

    async def _ask(
        self, tool: Tool, function: Callable[..., Any], call: Call, arguments: dict[str, Any], **instead: Any
    ) -> Any:
        """Calls a hook with the context that the next attempt would have, but for the fields in `instead`."""
        state, operation = self._held.state, self._held.observed.operations.get(call.operation_id or "")
        number = (operation.attempt if operation else call.attempt) + 1
        key = call.operation_id and f"{call.operation_id}-{number}"
        if operation and operation.belongs_to(state.task_id, call.call_id):
            key = operation.idempotency_key
        with logging_ids(state.task_id, call.call_id, call.operation_id):
            context = replace(self.context(state, call, number, key, tool.hook_seconds), **instead)
            return await call_hook(tool.hook_seconds, function, context, **arguments)

    def _refuse(self, call: Call, code: CallError, message: str, trace: str | None = None) -> None:
        self._held.write(outcomes.refusal(self._held.state, call, code, message, trace))


class _KeyFailed(Exception):
    pass


def _as_planned(tool: Tool, plan: steps.ToolPlanned | None, today: Identity, accepted_at: float) -> Identity:
    """A key function may give another value later. Unless a change to the tool was accepted, the call keeps its key."""
    if tool.undoes or not (tool.key_function and plan and plan.operation_id):
        return today
    is_changed = plan.at <= accepted_at or not _is_recorded_as(plan, tool)
    return today if is_changed else replace(today, operation_id=plan.operation_id, key=plan.value())


def _is_recorded_as(plan: steps.ToolPlanned, tool: Tool) -> bool:
    return (plan.recorded_as or plan.tool) == tool.operation


def _identity_of(plan: steps.ToolPlanned) -> tuple[object, ...]:
    return plan.effect, plan.operation_id, plan.digest


def _none(*_: object, **__: object) -> None:
    raise RuntimeError("The tool has no reconciler")
