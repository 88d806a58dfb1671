"""An operator who has the app's agents at hand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Unpack

from workflow.core.codes import FINISHED, Decision, Status
from workflow.core.errors import DecisionRefused, InputError
from workflow.database import liveness
from workflow.database.store import Store
from workflow.definition.agent import Agent
from workflow.engine.operator import Filters, Operator
from workflow.ledger.operation import Operation
from workflow.ledger.storage import read_operation
from workflow.runtime.forecast import Forecast, forecast, is_unblocked_by
from workflow.runtime.resources import key_signatures
from workflow.store import registry
from workflow.store.tasks import PAGE, TaskRow


class Deployed(Operator):
    def __init__(self, store: Store, agents: Mapping[str, Agent], *, masked: bool) -> None:
        self._store, self._agents, self._masked = store, agents, masked

    def accept(self, agent: Agent | str, *, by: str | None = None, reason: str | None = None) -> list[str]:
        """Let an agent run although its keyed tools were renamed or keyed anew. Returns the changes accepted."""
        known, author = self._agent(agent), self._author(by, reason)
        keys = key_signatures(known)
        return self.open().write(lambda connection: registry.accept(connection, known.name, keys, author)).result()

    def forecast(self, ids: Sequence[str] | None = None, **filters: Unpack[Filters]) -> Iterator[Forecast]:
        """For each task that `resume` would look at: where it stopped and what comes next. Changes nothing."""
        store = self.open()
        live = store.read(lambda connection: liveness.live_workers(connection, store.clock.now()))
        for page in self._resumable(ids, filters):
            for log in self._logs(page):
                agent = self._agents.get(log.row.agent)
                yield forecast(log, agent, self._look, store.clock.now(), held=log.row.worker in live)

    def _look(self, operation_id: str) -> Operation | None:
        return self._store.read(lambda connection: read_operation(connection, operation_id, self._store.clock.now()))

    def _agent(self, agent: Agent | str) -> Agent:
        name = agent.name if isinstance(agent, Agent) else agent
        known = self._agents.get(name) if isinstance(name, str) else None
        if known is None or (isinstance(agent, Agent) and agent is not known):
            raise InputError(f"The agent {name} is not among those loaded ({', '.join(self._agents)}). Load its app.")
        return known

    def _resumable(self, ids: Sequence[str] | None, filters: Filters) -> Iterator[list[TaskRow]]:
        """Pages of the named tasks, or of the loaded agents' unfinished ones."""
        if ids is not None:
            rows = list({row.id: row for row in self._rows([ids] if isinstance(ids, str) else list(ids))}.values())
            for row in rows:
                if self._agents and row.status not in FINISHED:
                    self._agent(row.agent)
            return (rows[start : start + PAGE] for start in range(0, len(rows), PAGE))
        selection = self._selection(filters)
        agents = [self._agent(name).name for name in selection.agents] if self._agents else selection.agents
        return self.open().pages(replace(selection, agents=agents or list(self._agents), unfinished=True))

    def _unblock(self, rows: Sequence[TaskRow]) -> None:
        """Queue the blocked tasks that now have what was missing."""
        for log in self._logs([row for row in rows if row.status == Status.BLOCKED and row.agent in self._agents]):
            if is_unblocked_by(self._agents[log.row.agent], log.state(), self._look, self._store.clock.now()):
                try:
                    reason = "The missing tool or reconciler is there now, or the attempt that hung is over."
                    self._decide(log.row.id, Decision.RETRY, None, self._store.writer.id, reason)
                except DecisionRefused:
                    continue  # someone else has just moved it on
