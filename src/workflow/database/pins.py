"""Copies of the two locks by which SQLite says "this database is open", in a form that a process cannot lose by
closing some other handle on the file. Only Linux has such locks: those of an open file description.
"""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import RLock

if sys.platform == "linux":
    import fcntl

# The file's suffix, and the start and length of the lock. They are part of SQLite's file format.
_LOCKS = (("", 0x40000002, 510), ("-shm", 128, 1))

# Handles that are done with, and their database. To close one would drop the locks of this process's other connections.
_spares: dict[int, Path] = {}
_spares_lock = RLock()  # the collector can release a pin at any moment


@contextmanager
def pinned(database: Path) -> Iterator[None]:
    """Hold both locks on a database. The caller has a connection open on it, in WAL mode."""
    with ExitStack() as undo:
        for suffix, start, length in _LOCKS if sys.platform == "linux" else ():
            with suppress(OSError):  # a file system without these locks: a lost WAL is still noticed
                handle = _open(f"{database}{suffix}")
                undo.callback(_spares.__setitem__, handle, database)
                _lock(handle, fcntl.F_RDLCK, start, length)
                undo.callback(_lock, handle, fcntl.F_UNLCK, start, length)
        try:
            yield
        except GeneratorExit:  # collected, perhaps in a forked child, whose unlocking would unpin its parent too
            undo.pop_all()
            raise


def close_spares() -> None:
    """Close the spare handles of databases that nobody has open any more."""
    with _spares_lock:
        for handle, database in list(_spares.items()):
            if handle in _spares and not (os.fstat(handle).st_nlink and os.path.exists(f"{database}-wal")):
                del _spares[handle]
                os.close(handle)


def _open(path: str) -> int:
    wanted = os.stat(path)
    with _spares_lock:
        for handle in list(_spares):
            if handle in _spares and os.path.samestat(os.fstat(handle), wanted):
                del _spares[handle]
                return handle
    return os.open(path, os.O_RDONLY)


def _lock(handle: int, kind: int, start: int, length: int) -> None:
    fcntl.fcntl(handle, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))


def _after_fork() -> None:
    """Close the child's spare handles. They are shared with the parent, which may use them again."""
    global _spares_lock
    _spares_lock = RLock()
    while _spares:
        os.close(_spares.popitem()[0])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
