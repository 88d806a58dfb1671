"""The queue, as workers share it out. A lane holds an agent's tasks of one batch, or with no batch, of one priority.

Lanes, and the tenants in a lane, are found by stepping through an index. So a claim costs the same however many tasks
are queued.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, Text, bindparam, cast, literal, literal_column, null, select, union_all

from workflow.common.codes import Ending
from workflow.database import tables
from workflow.database.tables import tasks
from workflow.features.batch_api import jobs
from workflow.features.batches import named_batches
from workflow.features.batches.named_batches import BatchRow
from workflow.ledger import waiters
from workflow.store.claims import Claim, claim_named
from workflow.store.tasks import Log

_LANE, _TENANT = literal_column(tables.LANE, Text), literal_column(tables.TENANT, Text)
# A paced batch is claimed from only this shortly before it may send, so that its tasks do not sit in every slot.
_PACE_LEAD_SECONDS = 0.25


class Lane(NamedTuple):
    agent: str
    key: str
    due_at: float  # of its first task
    batch: BatchRow | None

    @property
    def priority(self) -> int:
        return self.batch.priority if self.batch else int(self.key) if self.key.startswith(" ") else 0

    @property
    def ready_at(self) -> float:
        batch = self.batch
        paced_at = max(batch.next_request_at, batch.next_tokens_at) if batch and batch.has_rate else 0.0
        return max(self.due_at, paced_at - _PACE_LEAD_SECONDS)

    @property
    def is_full(self) -> bool:
        return self.batch is not None and _room(self.batch, 1) < 1


class Outlook(NamedTuple):
    lanes: list[Lane]  # less those of batches that are paused or have spent their budget
    is_busy: bool  # some task is being run, or is about to be woken
    has_jobs: bool  # something is on its way to or from the provider's Batch API


class HeldBack(NamedTuple):
    batch: str
    why: Ending | None  # None if it only has no room just now


def outlook(connection: Connection, agents: Sequence[str]) -> Outlook:
    # One statement, so that a task that moves between a lane and a worker is seen in one of them.
    found = connection.execute(_outlook(tuple(agents))).all() if agents else []
    heads, flags = [row for row in found if row[0] is not None], [row[1] for row in found if row[0] is None]
    batches = named_batches.read(connection, {key for _, key, _ in heads if key[:1].strip()})
    lanes = [Lane(agent, key, due_at, batches.get(key)) for agent, key, due_at in heads]
    return Outlook([lane for lane in lanes if not (lane.batch and lane.batch.hold)], "busy" in flags, "jobs" in flags)


@lru_cache(maxsize=32)
def _outlook(agents: tuple[str, ...]) -> Any:
    def first_lane(agent: Any, *after: Any) -> Any:
        queued = select(_LANE).select_from(tasks).where(tasks.c.agent == agent, tasks.c.due_at.is_not(None), *after)
        return queued.order_by(_LANE).limit(1).correlate_except(tasks).scalar_subquery()

    named = union_all(*(select(cast(literal(agent), Text).label("name")) for agent in agents)).subquery()
    walk = select(named.c.name, first_lane(named.c.name).label("lane")).cte("walk", recursive=True)
    walk = walk.union_all(
        select(walk.c.name, first_lane(walk.c.name, walk.c.lane < _LANE)).where(walk.c.lane.is_not(None))
    )
    in_lane = (tasks.c.agent == walk.c.name, walk.c.lane == _LANE, tasks.c.due_at.is_not(None))
    due_at = select(tasks.c.due_at).where(*in_lane).order_by(tasks.c.due_at).limit(1).scalar_subquery()
    # The `||` keeps the planner off the indexes that begin with the agent.
    mine = (tasks.c.agent + literal_column("''")).in_(agents)
    is_busy = (
        select(tasks.c.id).where(tasks.c.worker.is_not(None), mine).exists() | waiters.WITH_NEWS.where(mine).exists()
    )
    heads = select(walk.c.name, walk.c.lane, due_at).where(walk.c.lane.is_not(None))
    flags = {"'busy'": is_busy, "'jobs'": jobs.any_for(agents)}
    return union_all(
        heads, *(select(null(), literal_column(name), null()).where(holds) for name, holds in flags.items())
    )


def _queued(*columns: Any) -> Select[Any]:
    in_lane = (tasks.c.agent == bindparam("agent"), bindparam("lane") == _LANE, tasks.c.due_at.is_not(None))
    return select(*columns).select_from(tasks).where(*in_lane).limit(bindparam("limit"))


_OLDEST = (
    _queued(tasks.c.id)
    .where(tasks.c.due_at <= bindparam("now"))
    .order_by(tasks.c.due_at)
    .with_for_update(skip_locked=True)
)
_OF_TENANT = _OLDEST.where(bindparam("tenant") == _TENANT)
# The sum keeps the planner off the index by time, after which it would sort the whole lane.
_FIRST_TENANT = (
    _queued(_TENANT).where(tasks.c.due_at + literal_column("0") <= bindparam("now")).order_by(_TENANT, tasks.c.due_at)
)
_NEXT_TENANT = _FIRST_TENANT.where(bindparam("after") < _TENANT)


def claim_from(
    connection: Connection, lane: Lane, limit: int, worker: str, now: float, last_tenant: str | None
) -> tuple[list[Log], str | None]:
    """Tenants take turns, starting after `last_tenant`. Returns the tasks, and the tenant whose turn came last."""
    if (batch := lane.batch) and batch.concurrency:
        locked = named_batches.read_locked(connection, [batch.name])
        limit = _room(locked[batch.name], limit) if locked else 0
    if batch and batch.has_rate:
        limit = min(limit, ceil((batch.requests_per_minute or 1) / 60))
    if limit < 1:
        return [], last_tenant
    given = {"agent": lane.agent, "lane": lane.key, "now": now}
    ids = [*connection.execute(_OLDEST, given | {"limit": limit + 1}).scalars()]
    if len(ids) > limit:
        tenants = _tenants_after(connection, given | {"limit": 1}, last_tenant, limit)
        if len(tenants) == 1 < limit:
            ids = ids[:limit]
        else:
            share, ids = {"limit": limit // max(len(tenants), 1)}, []
            for tenant in tenants:
                ids += connection.execute(_OF_TENANT, given | share | {"tenant": tenant}).scalars()
        last_tenant = tenants[-1] if tenants else None
    logs = claim_named(connection, [Claim(id, worker, now) for id in ids]) if ids else []
    return [log for log in logs if log], last_tenant


def _tenants_after(connection: Connection, given: dict[str, Any], last: str | None, limit: int) -> list[str]:
    found: list[str] = []
    while len(found) < limit:
        tenant = None if last is None else connection.scalar(_NEXT_TENANT, given | {"after": last})
        last = connection.scalar(_FIRST_TENANT, given) if tenant is None else tenant
        if last is None or last in found:
            break
        found.append(last)
    return found


def claim_within_limits(connection: Connection, claims: list[Claim]) -> list[Log | HeldBack | None]:
    """Claim tasks by id, as far as their batches allow. None for a task that is not due."""
    results: list[Log | HeldBack | None] = [*claim_named(connection, claims, unless_restricted=True)]
    if not (missed := {claim.task_id for claim, log in zip(claims, results, strict=True) if log is None}):
        return results
    query = select(tasks.c.id, tasks.c.batch, tasks.c.due_at).where(tasks.c.id.in_(missed), named_batches.IS_RESTRICTED)
    if not (rows := {row.id: row for row in connection.execute(query).all() if row.due_at is not None}):
        return results
    batches, allowed = named_batches.read_locked(connection, {row.batch for row in rows.values()}), {}
    for place, claim in enumerate(claims):
        if row := rows.get(claim.task_id):
            batch = batches.get(row.batch)
            if batch and batch.hold:
                results[place] = HeldBack(row.batch, batch.hold)
            elif row.due_at > claim.now:
                continue
            elif batch and _room(batch, 1):
                allowed[place], batches[batch.name] = claim, batch._replace(running=batch.running + 1)
            else:
                results[place] = HeldBack(row.batch, None)
    for place, log in zip(allowed, claim_named(connection, [*allowed.values()]) if allowed else (), strict=True):
        results[place] = log
    return results


def _room(batch: BatchRow, wanted: int) -> int:
    return max(0, min(wanted, batch.concurrency - batch.running)) if batch.concurrency else wanted
