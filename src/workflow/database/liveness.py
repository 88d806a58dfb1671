"""Which workers are alive. A wrong answer costs time, never safety: the fencing token sees to that."""

import os
import socket
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import Connection, select

from workflow.database.tables import workers

_PREFIX = "workflow-worker-"


class Presence:
    """A file lock, which the kernel releases the moment that this process dies."""

    def __init__(self) -> None:
        self.host = socket.gethostname()
        # The folder outlives the lock file, and shows that another process sees the same disk as this one.
        self.path = os.path.join(tempfile.mkdtemp(prefix=_PREFIX), "lock")
        self._lock = FileLock(self.path, thread_local=False)
        self._lock.acquire()

    def leave(self, *, as_dead: bool) -> None:
        """`as_dead` keeps the folder, so that a lease that could not be given up is not waited for."""
        self._lock.release()
        if not as_dead:
            remove_lock(self.path)


def remove_lock(lock_path: str) -> None:
    path = Path(lock_path)
    if path.name == "lock" and path.parent.name.startswith(_PREFIX):
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()


def died_here(host: str | None, lock_path: str | None) -> bool:
    if host != socket.gethostname() or lock_path is None:
        return False
    folder = Path(lock_path).parent
    if not (folder.name.startswith(_PREFIX) and folder.is_dir()):
        return False
    try:
        with FileLock(lock_path, blocking=False):
            return True
    except (Timeout, OSError):
        return False


def live_workers(connection: Connection, now: float, among: Collection[str] | None = None) -> set[str]:
    """Those that run tasks, hold a lease, and are not known to have died."""
    query = select(workers).where(workers.c.expires_at > now, workers.c.host.is_not(None))
    rows = connection.execute(query if among is None else query.where(workers.c.id.in_(among))).all()
    return {row.id for row in rows if not died_here(row.host, row.lock_path)}
