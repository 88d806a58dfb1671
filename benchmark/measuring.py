"""What the measurements share: a command line, a throwaway database, and a process's peak memory."""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.postgres import Postgres

from .setting import DATABASES

POLL_SECONDS = 0.1


def parser_for(docstring: str) -> argparse.ArgumentParser:
    """A parser whose help is a module's docstring."""
    return argparse.ArgumentParser(description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter)


def parser_with_database(docstring: str) -> argparse.ArgumentParser:
    """A parser whose first argument names the database to measure."""
    parser = parser_for(docstring)
    parser.add_argument("database", choices=DATABASES)
    return parser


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


def peak_mb_until_exit(process: subprocess.Popen[str], at_each_poll: Callable[[], object] = lambda: None) -> float:
    """Wait for a process to exit, and return the most resident memory that it was seen to have."""
    peak = 0.0
    while process.poll() is None:
        peak = max(peak, peak_mb(process.pid))
        at_each_poll()
        time.sleep(POLL_SECONDS)
    return peak
