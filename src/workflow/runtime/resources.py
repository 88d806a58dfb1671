"""What the drivers of one process share."""

import asyncio
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from workflow.core.errors import DefinitionError
from workflow.core.text import Json, dumps
from workflow.database.store import Store
from workflow.definition.agent import Agent
from workflow.definition.tool import Tool
from workflow.ledger.policy import Effect
from workflow.runtime.limits.breaker import Breaker
from workflow.runtime.limits.gate import Gate
from workflow.runtime.limits.pacing import Pacer
from workflow.store import registry

if TYPE_CHECKING:
    from openai import AsyncOpenAI

    from workflow.ledger.attempt import RunningAttempt
    from workflow.responses.model import Model

logger = logging.getLogger("workflow")


@dataclass(frozen=True, slots=True)
class PreparedAgent:
    """An agent that may run: it has its client, its `deps`, and its definition in the log."""

    agent: Agent
    model: "Model"
    pacer: Pacer
    fields: Json
    definition: str
    sdk_version: str
    deps: Any


def key_signatures(agent: Agent) -> dict[str, str | None]:
    return {name: tool.key_signature for name, tool in agent.tools.items()}


def sensitive_fields(agent: Agent) -> dict[str, list[str]]:
    """By tool. Empty unless some tool has any."""
    fields = {name: sorted(tool.sensitive) for name, tool in agent.tools.items()}
    return fields if any(fields.values()) else {}


class Resources:
    def __init__(
        self,
        store: Store,
        agents: Mapping[str, Agent],
        requests_per_minute: float | None,
        tokens_per_minute: float | None,
    ) -> None:
        self.store, self.agents = store, agents
        self.gate = Gate()
        self.breakers: defaultdict[str, Breaker] = defaultdict(Breaker)
        # Side effects still running after their driver moved on. Closing waits a while for them.
        self.stragglers: set[RunningAttempt] = set()
        self._pacers: defaultdict[str, Pacer] = defaultdict(lambda: Pacer(requests_per_minute, tokens_per_minute))
        self._connections = asyncio.Semaphore(store.tool_connections)
        self._caps: dict[Tool, list[asyncio.Semaphore]] = {}
        self._ready: dict[str, PreparedAgent] = {}
        self._preparing = asyncio.Lock()
        self._default_client: AsyncOpenAI | None = None
        self._lifespans: list[asyncio.Task[None]] = []
        self._closing = asyncio.Event()

    def caps(self, tool: Tool) -> list[asyncio.Semaphore]:
        """What an attempt must hold, in the order to take it."""
        if tool not in self._caps:
            caps = [asyncio.Semaphore(tool.concurrency)] if tool.concurrency else []
            self._caps[tool] = [*caps, self._connections] if tool.policy.effect is Effect.TRANSACTIONAL else caps
        return self._caps[tool]

    async def ready(self, name: str) -> PreparedAgent:
        if name not in self._ready:
            async with self._preparing:
                if name not in self._ready:
                    self._ready[name] = await self._prepare(self.agents[name])
        return self._ready[name]

    async def close(self) -> None:
        self._closing.set()
        if self._default_client:
            await self._default_client.close()
        for error in filter(None, await asyncio.gather(*self._lifespans, return_exceptions=True)):
            # The tasks' outcomes are stored, and this must not pass for one of them.
            logger.warning("A lifespan failed as it ended: %s: %s", type(error).__name__, error)

    async def _prepare(self, agent: Agent) -> PreparedAgent:
        # Imported late: the SDK takes a second to load, and most commands never need it.
        from workflow.responses.client import default_client
        from workflow.responses.model import SDK_VERSION, Model

        client = agent.client or self._default_client or default_client()
        if agent.client is None:
            self._default_client = client
        model = Model(client, agent.secrets())
        body = dumps(agent.stored_fields())
        digest = hashlib.sha256(body.encode()).hexdigest()[:20]
        keys = key_signatures(agent)
        await self.store.write_async(lambda connection: registry.register(connection, agent.name, keys, digest, body))
        deps = await self._enter_lifespan(agent.name, agent.lifespan) if agent.lifespan else None
        return PreparedAgent(
            agent, model, self._pacers[model.provider], agent.request_fields(), digest, SDK_VERSION, deps
        )

    async def _enter_lifespan(self, name: str, lifespan: Callable[[], Any]) -> Any:
        entered: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        # One task enters and leaves it, as task groups and cancel scopes inside it require.
        self._lifespans.append(asyncio.create_task(self._hold_lifespan(name, lifespan, entered)))
        return await asyncio.shield(entered)

    async def _hold_lifespan(self, name: str, lifespan: Callable[[], Any], entered: "asyncio.Future[Any]") -> None:
        async with AsyncExitStack() as stack:
            try:
                manager = lifespan()
                if isinstance(manager, AbstractAsyncContextManager):
                    entered.set_result(await stack.enter_async_context(manager))
                elif hasattr(manager, "__enter__"):
                    # One thread enters and leaves it, as a sqlite3 connection requires.
                    thread = stack.enter_context(ThreadPoolExecutor(1))
                    in_thread, held = partial(asyncio.get_running_loop().run_in_executor, thread), ExitStack()
                    stack.push_async_callback(in_thread, held.close)
                    entered.set_result(await in_thread(held.enter_context, manager))
                else:
                    raise TypeError("it gave no context manager; put @contextmanager or @asynccontextmanager on it")
            except (Exception, SystemExit) as error:
                failure = DefinitionError(f"The lifespan of agent {name} failed: {type(error).__name__}: {error}")
                failure.__cause__ = error
                entered.set_exception(failure)
                return
            await self._closing.wait()
