"""A rehearsal's stand-in for an agent: the real model and read tools, and nothing that could have a side effect."""

import copy
from collections.abc import Iterator
from functools import partial
from types import MappingProxyType
from typing import Any

from workflow.common.codes import BlockReason, CallError
from workflow.common.errors import ToolError
from workflow.common.text import Json, loads
from workflow.common.usercode import call_hook
from workflow.database.store import Store
from workflow.definition.agent import Agent
from workflow.definition.context import ToolContext
from workflow.definition.tool import Tool
from workflow.features.batches.summary import RehearsedCall
from workflow.features.undo.storage import present_operation
from workflow.ledger import lookalikes
from workflow.ledger.operation import SUCCEEDED, Operation
from workflow.ledger.policy import Effect
from workflow.log.steps import FunctionCallOutput, OutputStatus
from workflow.loop.task import Task
from workflow.responses.history import History
from workflow.responses.requests import may_run_hosted_write
from workflow.store import registry
from workflow.store.first_calls import read_first_call

# What the model is given in place of a side effect's result.
STAND_IN_RESULT = {"rehearsal": "Nothing was done. Carry on as if this call had succeeded."}


class StandIn:
    """Its `agent` runs on a log of its own. The `real` log, if there is one, is only read."""

    def __init__(self, agent: Agent, real: Store | None) -> None:
        self._real = real
        self._salts = real.read(registry.read_salts) if real else {}
        self._would: dict[tuple[str, str], str] = {}
        self.agent = copy.copy(agent)
        self.agent.tools = MappingProxyType({name: self._harmless(tool) for name, tool in agent.tools.items()})
        self.agent.delivery = agent.delivery if agent.delivery == "stream" else "plain"  # nothing outlasts the process
        self.agent.on_blocked = self.agent.on_finished = None
        # Nobody gives the approval, so the MCP server never acts.
        self.agent.hosted_tools = tuple(
            hosted | {"require_approval": "always"} if _writes_unasked(hosted) else hosted
            for hosted in agent.hosted_tools
        )

    def calls(self, row_id: str, task: Task) -> Iterator[RehearsedCall]:
        """What a real run would do about each call that has a side effect."""
        for call in task.state.calls.values():
            output = call.output if isinstance(call.output, FunctionCallOutput) else None
            would = self._would.get((task.id, call.call_id))
            if call.hosted:
                would = "call_server"
            elif would is None and output and call.operation_id:
                would = "replay" if output.status is OutputStatus.REPLAYED else "refuse"
            elif task.blocked and (task.blocked.reason, task.blocked.call_id) == (BlockReason.LOOKALIKE, call.call_id):
                would = "block_as_lookalike"
            if would:
                yield RehearsedCall(row_id, call.tool, call.step.value(), would)

    def _harmless(self, tool: Tool) -> Tool:
        if tool.policy.effect is Effect.READ:
            return tool
        stub = copy.copy(tool)
        stub.function, stub.takes_context, stub.is_async = partial(self._in_place_of, tool), True, True
        stub.policy = tool.policy._replace(effect=Effect.WRITE, window=None, timeout=2 * tool.hook_seconds)
        stub.approval, stub.reconcile = False, None
        stub.child = stub.undo = stub.undoes = None
        return stub

    async def _in_place_of(self, tool: Tool, ctx: ToolContext, /, **arguments: Any) -> Any:
        call, own = (ctx.task_id, ctx.call_id), await self._operation(tool, ctx, arguments)
        # In a redo, the call may have been given an earlier task's operation.
        stored = await self._stored(ctx.operation_id or "") or await self._stored(own.id)
        if self._real and stored and stored.status is SUCCEEDED:
            first = await self._real.read_async(partial(read_first_call, operation=stored))
            if first.arguments and not tool.identifier.same_arguments(arguments, first.arguments):
                self._would[call] = "refuse"
                raise ToolError(CallError.OPERATION_CONFLICT, "This was already carried out with other arguments.")
            self._would[call] = "replay"
            return loads(stored.data) if stored.data else STAND_IN_RESULT
        if stored and stored.unsettled:
            self._would[call] = "wait"
        elif not tool.exact_key and await self._has_lookalike(own):
            self._would[call] = "block_as_lookalike"
        else:
            self._would[call] = "ask_approval" if await _needs_approval(tool, ctx, arguments) else "run"
        return STAND_IN_RESULT

    async def _operation(self, tool: Tool, ctx: ToolContext, arguments: dict[str, Any]) -> Operation:
        """As the real log would name it, under its own salt."""
        key = tool.key_function and await call_hook(tool.hook_seconds, tool.key_function, ctx, **arguments)
        salt = None if tool.scope else self._salts.get(tool.operation)
        named = tool.identifier.identify(
            arguments, tenant=ctx.tenant, task_id=ctx.task_id, call_id=ctx.call_id, salt=salt, key=key
        )
        return Operation(named.operation_id, ctx.tenant, tool.operation, named.likeness)

    async def _stored(self, id: str) -> Operation | None:
        if (real := self._real) is None:
            return None
        return await real.read_async(lambda connection: present_operation(connection, id, real.clock.moment()))

    async def _has_lookalike(self, operation: Operation) -> bool:
        return bool(self._real and await self._real.read_async(partial(lookalikes.find, operations=[operation])))


def _writes_unasked(hosted: Json) -> bool:
    return may_run_hosted_write({"tools": [hosted]}, History(), approval_forced=False)


async def _needs_approval(tool: Tool, ctx: ToolContext, arguments: dict[str, Any]) -> bool:
    if isinstance(tool.approval, bool):
        return tool.approval
    try:
        return await call_hook(tool.hook_seconds, tool.approval, ctx, **arguments) is not False
    except Exception:  # as in a real run: when the rule cannot say, a person does
        return True
