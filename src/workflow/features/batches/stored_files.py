"""The files that batches have run, by digest, so that a rerun can be told from another file with the same rows."""

from collections.abc import Sequence

from sqlalchemy import Connection, select, text

from workflow.common.text import Json, loads
from workflow.database.queue import notify
from workflow.database.tables import batches, steps, tasks
from workflow.log.codec import Kind
from workflow.store.commit import Append, Appended, append_all
from workflow.store.tasks import PAGE, TaskRow, read_rows

_ADD = text(
    "INSERT INTO workflow_batches (prefix, digest, rough_digest, created_at)"
    " VALUES (:prefix, :digest, :rough_digest, :now) ON CONFLICT DO NOTHING"
)


def record(connection: Connection, prefix: str, digest: str, rough_digest: str, now: float) -> None:
    connection.execute(_ADD, {"prefix": prefix, "digest": digest, "rough_digest": rough_digest, "now": now})


def files(connection: Connection, prefix: str) -> dict[str, str]:
    """The rough digest of each file that was run under the prefix, by its digest."""
    query = select(batches.c.digest, batches.c.rough_digest).where(batches.c.prefix == prefix)
    return {row.digest: row.rough_digest for row in connection.execute(query).all()}


def ids_after(connection: Connection, agent: str, start: str, after: str) -> list[str]:
    """A page of an agent's task ids, less redos', that begin with `start`. SQLite ignores the case of `start`."""
    query = select(tasks.c.id).where(tasks.c.id > after, tasks.c.id.startswith(start, autoescape=True))
    return list(
        connection.scalars(
            query.where(tasks.c.agent == agent, tasks.c.redo_of.is_(None)).order_by(tasks.c.id).limit(PAGE)
        ).all()
    )


def submissions(connection: Connection, ids: Sequence[str]) -> list[tuple[str, str | None, Json]]:
    """Each task's id and tenant, and what it was submitted with, which is empty once that is erased."""
    first = tasks.outerjoin(steps, (steps.c.task_id == tasks.c.id) & (steps.c.seq == 1))
    query = select(tasks.c.id, tasks.c.tenant, steps.c.content).select_from(first).where(tasks.c.id.in_(ids))
    rows = connection.execute(query.order_by(tasks.c.id)).all()
    return [(id, tenant, loads(content or "{}")) for id, tenant, content in rows]


def definitions_used(connection: Connection, ids: Sequence[str]) -> set[tuple[str, str]]:
    """Each task's id, with the hash of each definition that its requests were sent with."""
    query = select(steps.c.task_id, steps.c.facts).where(steps.c.task_id.in_(ids), steps.c.kind == Kind.REQUEST.value)
    return {(task_id, loads(facts)["definition"]) for task_id, facts in connection.execute(query).all()}


def queue(connection: Connection, appends: list[Append]) -> dict[str, TaskRow]:
    """Store new tasks. Returns the rows of those whose id was taken."""
    outcomes = zip(appends, append_all(connection, appends), strict=True)
    notify(connection)
    return read_rows(connection, [append.task_id for append, outcome in outcomes if outcome is Appended.FENCED])
