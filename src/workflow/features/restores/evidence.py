"""What shows that a log has been rewound: that it may lack commits which it once had.

An operator's recovery begins a new epoch. It answers for whatever was lost in the epochs before.
"""

import os
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, select, text
from sqlalchemy.exc import DBAPIError

from workflow.common.clock import Moment
from workflow.common.errors import DatabaseError
from workflow.common.text import loads
from workflow.database import liveness
from workflow.database.connections import Database
from workflow.database.store import Store
from workflow.database.tables import identity, workers
from workflow.features.restores.witness import Mark, Witness

# Postgres begins a new timeline whenever a standby is promoted, or a recovery stops at a point in time.
TIMELINE = "CAST(CAST('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8) AS bit(32)) AS int)"
# Of SQLite, and of a server that does not tell.
NO_TIMELINE = 0

# Not supported, not permitted, no such function, and not at this `wal_level`.
_REFUSALS = ("0A000", "42501", "42883", "55000")


def read_timeline(connection: Connection, *, in_transaction: bool) -> int:
    query = f"SELECT {TIMELINE} WHERE NOT pg_is_in_recovery()"
    return int(_unless_refused(connection, query, in_transaction) or NO_TIMELINE)


def read_system_id(connection: Connection, *, in_transaction: bool) -> str:
    """Empty if the server does not tell."""
    return str(_unless_refused(connection, "SELECT system_identifier FROM pg_control_system()", in_transaction) or "")


def _unless_refused(connection: Connection, query: str, in_transaction: bool) -> Any:
    try:
        with connection.begin_nested() if in_transaction else nullcontext():
            return connection.scalar(text(query))
    except DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) not in _REFUSALS:
            raise
        return None


# A dump is restored into new tables, and a template is copied into a new database.
_TABLES = text("""
    SELECT concat_ws('/', oid, CAST(CAST('workflow_identity' AS regclass) AS oid)), pg_is_in_recovery()
    FROM pg_database WHERE datname = current_database()
""")

COPIED = "It is a copy: another file, or a dump that was restored."
UNVOUCHED = "Postgres was promoted or recovered to a point in time, and no earlier worker or witness vouches for it."


class LogIdentity(NamedTuple):
    id: str
    epoch: int
    forgotten_through: float  # the rows of writers that were last seen before then may have been deleted
    home: str | None  # the file or the tables that it was first written in
    timeline: int | None
    vouched_timeline: int | None
    evidence: str | None  # set while it is rewound
    noticed_at: float | None
    careful_since: str | None  # a moment, in JSON


class Whereabouts(NamedTuple):
    """Where the log is found to be now."""

    home: str
    timeline: int | None  # None on a standby
    place: str  # what the witness knows it by; a failover does not change it


class Continuity(NamedTuple):
    rewound: str | None  # the evidence
    careful_since: Moment | None
    epoch: int


def read_identity(connection: Connection) -> LogIdentity:
    row = connection.execute(select(*(identity.c[name] for name in LogIdentity._fields))).first()
    if row is None:
        raise DatabaseError("The log has lost its identity. If it is being restored, wait, then run: workflow recover")
    return LogIdentity(*row)


def read_whereabouts(
    connection: Connection, database: Database, log: LogIdentity, *, in_transaction: bool = True
) -> Whereabouts:
    """What the server does not tell is taken to be as the log has it."""
    if database.path:
        # Not the device's number, which changes from one boot or container to the next.
        return Whereabouts(str(database.path.stat().st_ino), NO_TIMELINE, os.path.realpath(database.path))
    tables, is_standby = connection.execute(_TABLES).one()
    system_id = read_system_id(connection, in_transaction=in_transaction)
    if log.home is not None:
        stored_id = log.home.partition("/")[0]
        system_id = stored_id and (system_id or stored_id)
    timeline = read_timeline(connection, in_transaction=in_transaction) or log.timeline or NO_TIMELINE
    home = f"{system_id}/{tables}"
    return Whereabouts(home, None if is_standby else timeline, home)


def read_continuity(connection: Connection, database: Database, now: Moment) -> Continuity:
    """What a writer would find. Changes nothing, and must not be called inside a snapshot."""
    log = read_identity(connection)
    here, evidence = read_whereabouts(connection, database, log, in_transaction=False), log.evidence
    if evidence is None and here.timeline is not None:  # a standby may lag
        seen = Witness(log.id, here.place).read()
        evidence = copy_or_loss(connection, log, here, seen)
        if evidence is None and log.timeline not in (None, NO_TIMELINE, here.timeline):
            awaited = yet_to_vouch(connection, here.timeline, now)
            if awaited and not any(worker.is_live for worker in awaited.values()):
                evidence = silence_of(min(awaited))
            elif not (awaited or log.vouched_timeline == here.timeline or witness_vouches(connection, log, seen)):
                evidence = UNVOUCHED
    return Continuity(evidence, careful_since(log), log.epoch)


def careful_since(log: LogIdentity) -> Moment | None:
    return Moment(*loads(log.careful_since)) if log.careful_since else None


def copy_or_loss(connection: Connection, log: LogIdentity, here: Whereabouts, seen: Mark | None) -> str | None:
    if seen and lacks(log, seen, connection.scalar(select(workers.c.commits).where(workers.c.id == seen.writer))):
        return loss_of(seen, "this host's witness")
    return COPIED if log.home not in (None, here.home) else None


def lacks(log: LogIdentity, mark: Mark, stored_commits: int | None) -> bool:
    if mark.epoch != log.epoch:
        return mark.epoch > log.epoch
    return mark.at > log.forgotten_through if stored_commits is None else stored_commits < mark.commits


def loss_of(mark: Mark, seen_by: str) -> str:
    return f"It lacks a commit that {seen_by} saw at {datetime.fromtimestamp(mark.at, UTC):%Y-%m-%d %H:%M:%S} UTC."


def silence_of(worker_id: str) -> str:
    return f"Postgres was promoted or recovered to a point in time, and worker {worker_id} has not vouched for it."


def yet_to_vouch(connection: Connection, timeline: int, now: Moment) -> dict[str, liveness.WorkerState]:
    """The workers that may have made commits which the new timeline lacks. The witness speaks for the dead here."""
    moved = set(connection.scalars(select(workers.c.id).where(workers.c.timeline == timeline)))
    found = liveness.read_workers(connection, now)
    return {id: worker for id, worker in found.items() if id not in moved and worker.gone is None}


def witness_vouches(connection: Connection, log: LogIdentity, seen: Mark | None) -> bool:
    """Only for a log whose last work was done from this host. Of other hosts' commits it knows nothing."""
    if seen is None or (seen.epoch, seen.timeline) != (log.epoch, log.timeline):
        return False
    hosts = select(workers.c.id).where(workers.c.timeline == log.timeline, workers.c.host.is_not(None))
    last = connection.scalar(hosts.order_by(workers.c.expires_at.desc()).limit(1))
    return last is not None and last.rsplit(":", 2)[0] == seen.writer.rsplit(":", 2)[0]


def continuity_of(store: Store) -> Continuity:
    """Whether the log is rewound, or in careful mode."""
    return store.read(lambda connection: read_continuity(connection, store.database, store.clock.moment()))
