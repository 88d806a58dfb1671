"""What the measuring scripts share."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.postgres import Postgres


@contextmanager
def throwaway_database(kind: str, *, fsync: bool = False) -> Iterator[str]:
    """The URL of an empty "sqlite" or "postgres" database. `fsync` is for Postgres, since a SQLite log always syncs."""
    if kind == "postgres":
        with Postgres(fsync=fsync) as server:
            yield server.create_database()
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/workflow.db"


def peak_mb(pid: int) -> float:
    """The most resident memory so far. Zero once the process has exited."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0
