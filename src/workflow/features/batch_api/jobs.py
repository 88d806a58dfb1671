"""Jobs for the provider's Batch API. A job's id is that of the operation that creates it there.

A request is in one job at a time. It goes into another only once its job is known not to have run it.
A worker holds a job while it takes one step with it, and every write but an attempt's end checks that it still does.
"""

import secrets
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate
from math import ceil
from typing import Any, NamedTuple

from sqlalchemy import Connection, exists, func, select

from workflow.common.clock import Moment
from workflow.common.codes import Ending, Status
from workflow.database import liveness
from workflow.database.tables import job_requests, jobs, tasks
from workflow.features.batches import named_batches
from workflow.ledger.storage import Stale
from workflow.store.tasks import PAGE

# The provider's limits on one file, which is for one model.
MAX_JOB_REQUESTS = 50_000
MAX_JOB_BYTES = 200_000_000
# How much of a job's requests, or of its results, is in memory at once. It is there in several copies.
BYTES_A_PAGE = 1_000_000
# Under a budget, the first job is kept this small, since nothing yet says what a response costs.
FIRST_JOB_UNDER_A_BUDGET = 100
# The provider takes 2,000 jobs an hour.
_SPACING_SECONDS = 2.0
# For this long after a job met the limit on enqueued tokens, its model gets one smaller job at a time.
_SMALLER_JOBS_SECONDS = 3600.0
_SMALLER_JOBS_SPACING_SECONDS = 30.0

_job, _request = jobs.c, job_requests.c
_IS_OPEN, _IS_UNSENT = _job.due_at.is_not(None), _request.job_id.is_(None)
_IS_WANTED = select(tasks.c.status != Status.CANCELLED.value).where(tasks.c.id == _request.task_id).scalar_subquery()
_HAS_REQUESTS = select(_request.id).where(_request.job_id == _job.id, _IS_WANTED).exists()


class JobRow(NamedTuple):
    id: str
    agent: str
    model: str
    task_id: str  # the first of its tasks, under which its operation is listed
    requests: int
    size: int
    created_at: float
    uploads: int  # begun
    failures: int  # calls to the provider that have failed in a row
    batch: str | None
    due_at: float | None  # None once its files are deleted
    worker: str | None
    file_id: str | None
    provider_id: str | None
    emptied_at: float | None  # when it was first seen to have no request left
    next_size: int | None  # if it met the limit on enqueued tokens: how large the next may be


class Unsent(NamedTuple):
    """Requests that could share a job."""

    agent: str
    batch: str | None
    model: str
    since: float


class Formed(NamedTuple):
    """What came of trying to form a job: the job, a time to try again, or its batch's reason to send nothing."""

    job_id: str | None = None
    again_at: float | None = None  # when it is worth trying again, if no job is in the way
    hold: Ending | None = None


def any_for(agents: Collection[str]) -> Any:
    """A SQL condition: whether these agents have anything on its way to or from the provider."""
    is_open = select(_job.id).where(_IS_OPEN, _job.agent.in_(agents)).exists()
    is_unsent = select(_request.id).where(_IS_UNSENT, _request.agent.in_(agents)).exists()
    return is_open | is_unsent | select(_request.id).where(_request.is_news.is_not(None)).exists()


def exist_for(connection: Connection, agents: Collection[str]) -> bool:
    return bool(connection.scalar(select(any_for(agents))))


def unsent(connection: Connection, agents: Collection[str]) -> list[Unsent]:
    groups = (_request.agent, _request.batch, _request.model)
    query = select(*groups, func.min(_request.created_at)).where(_IS_UNSENT, _request.agent.in_(agents))
    return [Unsent(*row) for row in connection.execute(query.group_by(*groups)).all()]


def due_times(connection: Connection, agents: Collection[str]) -> dict[str, float]:
    """When each open job of these agents is due, by its id. One whose tasks have all been cancelled is due at once."""
    query = select(_job.id, _job.due_at, _job.emptied_at.is_(None) & ~_HAS_REQUESTS)
    rows = connection.execute(query.where(_IS_OPEN, _job.agent.in_(agents)).order_by(_job.created_at)).all()
    return {id: 0.0 if is_emptied else due_at for id, due_at, is_emptied in rows}


def form(connection: Connection, group: Unsent, now: float) -> Formed:
    """Put as many of the requests in a new job as every limit allows."""
    most, most_bytes = MAX_JOB_REQUESTS, MAX_JOB_BYTES
    if group.batch is not None:
        if (batch := named_batches.read_locked(connection, [group.batch]).get(group.batch)) is None:
            return Formed(again_at=now + _SPACING_SECONDS)
        if batch.hold:
            return Formed(hold=batch.hold)
        if batch.has_budget:
            in_jobs = select(func.count()).where(_request.batch == batch.name, ~_IS_UNSENT)
            left = FIRST_JOB_UNDER_A_BUDGET if batch.requests_left is None else ceil(batch.requests_left)
            most = min(most, left - connection.execute(in_jobs).scalar_one())

    lately = (_job.agent == group.agent, _job.model == group.model, _job.created_at > now - _SMALLER_JOBS_SECONDS)
    latest, next_size = connection.execute(
        select(func.max(_job.created_at), func.min(_job.next_size)).where(*lately)
    ).one()
    if next_size is not None:
        most_bytes = next_size
        most = 0 if _others_open(connection, group.model, "") else most
    ready_at = (latest or 0.0) + (_SPACING_SECONDS if next_size is None else _SMALLER_JOBS_SPACING_SECONDS)
    if most < 1 or now < ready_at:
        return Formed(again_at=max(ready_at, now + _SPACING_SECONDS) if most < 1 else ready_at)

    in_group = (_request.agent == group.agent, _request.batch == group.batch, _request.model == group.model)
    # Later turns first, so that a limit leaves few tasks half done.
    query = select(_request.id, _request.size, _request.task_id).where(_IS_UNSENT, *in_group)
    query = query.order_by(_request.turn.desc(), _request.created_at).limit(most).with_for_update(skip_locked=True)
    job_id = f"op_{secrets.token_hex(16)}"
    count, size, first_task = 0, 0, None
    with connection.execute(query, execution_options={"yield_per": 5 * PAGE}) as found:
        for page in found.partitions(5 * PAGE):
            fitting = _fitting(page, most_bytes - size, at_least=0 if count else 1)
            if fitting:
                ids = [row.id for row in fitting]
                connection.execute(job_requests.update().where(_request.id.in_(ids)).values(job_id=job_id))
                count, size = count + len(ids), size + sum(row.size for row in fitting)
                first_task = first_task or fitting[0].task_id
            if len(fitting) < len(page):
                break
    if not count:
        return Formed(again_at=now + _SPACING_SECONDS)
    row = {"id": job_id, "agent": group.agent, "batch": group.batch, "model": group.model, "task_id": first_task}
    counts = {"requests": count, "size": size, "uploads": 0, "failures": 0}
    connection.execute(jobs.insert().values(**row, **counts, created_at=now, due_at=now))
    return Formed(job_id, now + _SPACING_SECONDS)


def take(connection: Connection, job_id: str, worker: str, now: Moment) -> JobRow | None:
    """Hold a job for this worker, and return its row. None if it has ended, or another live worker holds it."""
    row = connection.execute(select(jobs).where(_job.id == job_id, _IS_OPEN).with_for_update(skip_locked=True)).first()
    if row is None or (row.worker not in (None, worker) and row.worker in liveness.live_workers(connection, now)):
        return None
    values: dict[str, Any] = {"worker": worker}
    if row.emptied_at is None and not connection.scalar(
        select(_HAS_REQUESTS).select_from(jobs).where(_job.id == job_id)
    ):
        values["emptied_at"] = now.at
    connection.execute(jobs.update().where(_job.id == job_id).values(values))
    return JobRow(*row)._replace(**values)


def change(connection: Connection, job: JobRow, **values: Any) -> JobRow:
    """Update a job that this worker holds, and return its new row.

    Raises Stale if the job has gone to another worker. With no values, it only checks that.
    """
    held = jobs.update().where(_job.id == job.id, _job.worker == job.worker)
    if not connection.execute(held.values({"worker": job.worker} | values)).rowcount:
        raise Stale
    return job._replace(**values)


def unanswered(connection: Connection, job_id: str, after: str, limit: int) -> dict[str, str]:
    """A page of the job's requests that are still awaited: task ids by request id, in the order of the latter.

    Large requests come a few at a time.
    """
    query = select(_request.id, _request.size, _request.task_id).where(_request.job_id == job_id, _request.id > after)
    query = query.where(_request.result.is_(None), _IS_WANTED)
    rows = connection.execute(query.order_by(_request.id).limit(limit)).all()
    return {row.id: row.task_id for row in _fitting(rows, BYTES_A_PAGE, at_least=1)}


def answer_the_rest(connection: Connection, job: JobRow, result: str) -> None:
    """Give this result to each of the job's requests that is still awaited."""
    change(connection, job)
    rest = job_requests.update().where(_request.job_id == job.id, _request.result.is_(None), _IS_WANTED)
    connection.execute(rest.values(result=result, is_news=1))


def lacks_results(connection: Connection, job_id: str) -> bool:
    """Whether any of the job's requests has no result. Unlike `unanswered`, it counts those of cancelled tasks."""
    return bool(connection.scalar(select(exists().where(_request.job_id == job_id, _request.result.is_(None)))))


def forget_the_rest(connection: Connection, job: JobRow) -> None:
    """Delete the requests of cancelled tasks that a job which is over did not answer."""
    change(connection, job)
    connection.execute(job_requests.delete().where(_request.job_id == job.id, _request.result.is_(None), ~_IS_WANTED))


def put_back(connection: Connection, job: JobRow) -> None:
    """Free a job's unanswered requests for another job. The job must be known to have run nothing."""
    change(connection, job)
    rest = job_requests.update().where(_request.job_id == job.id, _request.result.is_(None), _IS_WANTED)
    connection.execute(rest.values(job_id=None))


def shrink_after_token_limit(connection: Connection, job: JobRow, result: str) -> None:
    """Put back the requests of a job that met the limit on enqueued tokens, and bound the size of the next.

    A request that cannot fit even by itself is given `result`.
    """
    was_alone = not _others_open(connection, job.model, job.id)
    if was_alone and job.requests == 1:
        answer_the_rest(connection, job, result)
    elif job.next_size is None:
        change(connection, job, next_size=job.size // 2 if was_alone else job.size)
        put_back(connection, job)


def _fitting(requests: Sequence[Any], room_bytes: int, *, at_least: int) -> Sequence[Any]:
    """As many of the first requests as there is room for."""
    return requests[: max(at_least, bisect_right([*accumulate(each.size for each in requests)], room_bytes))]


def _others_open(connection: Connection, model: str, job_id: str) -> bool:
    return (
        connection.execute(select(_job.id).where(_IS_OPEN, _job.model == model, _job.id != job_id)).first() is not None
    )
