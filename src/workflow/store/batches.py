"""The files that batches have run, by digest, so that a rerun can be told from another file with the same rows."""

from sqlalchemy import Connection, select, text

from workflow.core.text import dumps, loads
from workflow.database.queue import notify
from workflow.database.tables import batches
from workflow.store.appends import Append, Appended, append_all
from workflow.store.tasks import TaskRow, read_rows

# Keeps the check of a new file quick, however many came before it.
FILES_COMPARED = 100

_ADD = text(
    "INSERT INTO workflow_batches (prefix, digest, rough_digest, sample, created_at)"
    " VALUES (:prefix, :digest, :rough_digest, :sample, :now) ON CONFLICT DO NOTHING"
)


def record(
    connection: Connection, prefix: str, digest: str, rough_digest: str, sample: dict[str, str], now: float
) -> None:
    values = {"prefix": prefix, "digest": digest, "rough_digest": rough_digest, "sample": dumps(sample), "now": now}
    connection.execute(_ADD, values)


def samples(connection: Connection, prefix: str) -> list[dict[str, str]]:
    """Those of the latest files under the prefix."""
    query = select(batches.c.sample).where(batches.c.prefix == prefix).order_by(batches.c.created_at.desc())
    return [loads(sample) for sample in connection.execute(query.limit(FILES_COMPARED)).scalars().all()]


def related(connection: Connection, prefix: str, digest: str, rough_digest: str) -> dict[str, float]:
    """When this file, and each that is roughly the same, was first run under the prefix. By digest."""
    # Two files with different ids are different work. If only one has ids, the inputs alone are compared.
    rough, inputs = batches.c.rough_digest, rough_digest.partition("-")[0]
    same = (batches.c.digest == digest) | rough.startswith(rough_digest) | (rough == inputs)
    query = select(batches.c.digest, batches.c.created_at).where(batches.c.prefix == prefix, same)
    return {row.digest: row.created_at for row in connection.execute(query).all()}


def queue(connection: Connection, appends: list[Append]) -> dict[str, TaskRow]:
    """Store new tasks. Returns the rows of those whose id was taken."""
    outcomes = zip(appends, append_all(connection, appends), strict=True)
    notify(connection)
    return read_rows(connection, [append.task_id for append, outcome in outcomes if outcome is Appended.FENCED])
