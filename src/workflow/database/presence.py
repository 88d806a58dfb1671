"""Proof, for other processes on the same host, that a worker has died, and of when.

A worker holds a lock on a file, which the kernel releases the moment that the process dies. It also keeps the time in
that file, whether or not it can reach the database. A file that is missing or holds no time proves nothing.
"""

import os
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from threading import Event

from workflow.common.clock import Clock, Moment
from workflow.common.text import dumps, loads
from workflow.common.threads import start_thread

if sys.platform != "win32":
    import fcntl

_PREFIX = "workflow-worker-"
_BEAT_SECONDS = 0.25
_BEAT_BYTES = 128


class Presence:
    """This worker's lock file, and the thread that keeps the time in it."""

    def __init__(self, clock: Clock) -> None:
        self.host = socket.gethostname()
        self._clock, self._left = clock, Event()
        self._file, self.path = tempfile.mkstemp(prefix=_PREFIX)
        if sys.platform != "win32":
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self._beat()
        self._thread = start_thread("workflow-presence", self._keep_beating)

    def leave(self, *, as_dead: bool) -> None:
        """Release the lock, and delete the file.

        `as_dead` keeps the file, so that a lease that could not be given up is not waited for.
        """
        self._left.set()
        self._thread.join()
        self._beat()
        os.close(self._file)
        if not as_dead:
            remove_lock(self.path)

    def _keep_beating(self) -> None:
        while not self._left.wait(_BEAT_SECONDS):
            self._beat()

    def _beat(self) -> None:
        with suppress(OSError):  # a full disk: the bytes that are there are rewritten in place, or never were
            os.lseek(self._file, 0, os.SEEK_SET)
            os.write(self._file, dumps(self._clock.moment()).ljust(_BEAT_BYTES).encode())


def remove_lock(lock_path: str) -> None:
    if Path(lock_path).name.startswith(_PREFIX):
        with suppress(OSError):
            os.unlink(lock_path)


def died_here(host: str | None, lock_path: str | None) -> Moment | None:
    """A moment by which the worker had died, if this host can prove that it has."""
    if sys.platform == "win32" or host != socket.gethostname() or not Path(lock_path or "").name.startswith(_PREFIX):
        return None
    with suppress(OSError, ValueError, TypeError), open(lock_path or "") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return Moment(*loads(file.read())).plus(2 * _BEAT_SECONDS)
    return None
