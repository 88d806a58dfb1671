"""Whose turn it is for a worker's free slots."""

from dataclasses import dataclass
from itertools import count
from math import ceil

from workflow.database.store import Store
from workflow.store.batching import lanes
from workflow.store.batching.lanes import Lane
from workflow.store.tasks import Log


@dataclass(slots=True)
class _LastClaim:
    number: int = 0
    tenant: str | None = None


class FairClaims:
    """The highest priority goes first. Among equals, lanes take turns, and within a lane its tenants do."""

    def __init__(self, store: Store) -> None:
        self._store, self._numbers = store, count(1)
        self._last: dict[tuple[str, str], _LastClaim] = {}

    async def claim(self, open_lanes: list[Lane], free: int) -> list[Log]:
        """From the one lane whose turn it is."""
        now, me = self._store.clock.now(), self._store.writer.id
        self._last = {key: self._last.get(key, _LastClaim()) for key in ((lane.agent, lane.key) for lane in open_lanes)}
        ready = [lane for lane in open_lanes if lane.ready_at <= now]
        highest = max((lane.priority for lane in ready), default=0)
        if not (equals := [lane for lane in ready if lane.priority == highest]):
            return []
        lane = min(equals, key=lambda lane: (self._last[lane.agent, lane.key].number, lane.due_at))
        last, share = self._last[lane.agent, lane.key], ceil(free / len(equals))
        last.number = next(self._numbers)
        logs, last.tenant = await self._store.write_async(
            lambda connection: lanes.claim_from(connection, lane, share, me, now, last.tenant)
        )
        return logs
