"""What a host remembers of each log, outside the database, so that a restore does not take it back too.

That is each log's latest commit, and the logs that each app has used.

Safety against a crash never depends on it. Nothing here is synced, and a folder that cannot be used stops nothing.
"""

import hashlib
import os
import tempfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from platformdirs import user_state_path

from workflow.common.errors import Command, DatabaseError
from workflow.common.text import dumps, loads
from workflow.database.connections import Database

FOLDER_VARIABLE = "WORKFLOW_STATE_DIR"

# A witness's file has a mark, then room for that mark's checksum if it is harmless to lose, then the log's place.
_HARMLESS_AT = 504
_PLACE_AT = 512
_SQLITE = "sqlite:///"


class Mark(NamedTuple):
    """A commit that was seen to be stored."""

    writer: str
    commits: int
    at: float
    epoch: int
    timeline: int

    def encoded(self) -> bytes:
        """Its checksum, in 8 bytes, and then its JSON."""
        body = dumps(self).encode()
        return b"%08x%b" % (zlib.crc32(body), body)


class Witness:
    """The latest commit to one log from this host. Its processes overwrite one record, at the start of a file."""

    def __init__(self, log_id: str, place: str) -> None:
        self._place = place
        self._file: BinaryIO | None = None
        self._path = state_path("temporary" if _is_temporary(place) else "logs") / _name(f"{log_id} {place}")

    def open(self) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = file = open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)  # noqa: SIM115
            if not file.seek(0, os.SEEK_END):
                file.seek(_PLACE_AT)
                file.write(os.fsencode(self._place))
                _forget_deleted_temporary_logs()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def read(self) -> Mark | None:
        with suppress(OSError):
            if self._file:
                return _mark_in(self._file)
            with self._path.open("rb") as file:
                return _mark_in(file)
        return None

    def write(self, mark: Mark) -> None:
        self._write_at(0, mark.encoded().ljust(_PLACE_AT))

    def clear(self) -> None:
        self._write_at(0, b"".ljust(_PLACE_AT))

    def note_harmless(self, mark: Mark) -> None:
        """Record that up to this commit, the log held nothing whose loss could cause an effect.

        The note names the mark, so it says nothing of a later one that another process has written meanwhile.
        """
        self._write_at(_HARMLESS_AT, mark.encoded()[:8])

    def is_harmless(self, mark: Mark) -> bool:
        with suppress(OSError):
            return self._path.read_bytes()[_HARMLESS_AT:_PLACE_AT] == mark.encoded()[:8]
        return False

    def _write_at(self, offset: int, data: bytes) -> None:
        if self._file:
            with suppress(OSError):
                self._file.seek(offset)
                self._file.write(data)


def refuse_second_file(database: Database, apps: Collection[str]) -> None:
    """Raises DatabaseError if these apps seem to be run from the wrong directory, where they would start a new log.

    They do if the URL is relative, and they have used any other lasting log from this host.
    """
    if not (database.is_relative and _is_lasting(str(database))):
        return
    if others := [url for app in apps for url in _logs_of(app)]:
        raise DatabaseError(
            f"There is no log in {database}, but this app has one in {others[-1]}. A blank log would repeat its side "
            "effects. Name that one by its full URL. To start a second log on purpose, run:",
            Command("db upgrade", options=["--db", str(database)]),
        )


def note_use(database: Database, apps: Collection[str]) -> None:
    """Remember that these apps have used this log, for `refuse_second_file`."""
    if not _is_lasting(url := str(database)):
        return
    for app in apps:
        if url not in (known := _logs_of(app)):
            with suppress(OSError):
                state_path("apps").mkdir(mode=0o700, parents=True, exist_ok=True)
                (state_path("apps") / _name(app)).write_text(dumps([*known, url]), encoding="utf-8")


def _logs_of(app: str) -> list[str]:
    """The URLs of the lasting logs that this app has used from this host, less the files that are gone."""
    try:
        urls = loads((state_path("apps") / _name(app)).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return []
    # Release 0.2.0 recorded temporary logs too.
    return [url for url in urls if _is_lasting(url) and ((path := _file_of(url)) is None or os.path.exists(path))]


def _is_lasting(url: str) -> bool:
    """False only for a file in a folder made under the system's temporary one, where a fresh start is meant."""
    path = _file_of(url)
    return path is None or _temporary_folder() not in Path(os.path.realpath(path)).parent.parents


def _file_of(url: str) -> str | None:
    return url.removeprefix(_SQLITE) if url.startswith(_SQLITE) else None


def _mark_in(file: BinaryIO) -> Mark | None:
    """The file's mark. None if there is none yet, or another process is half way through writing it."""
    file.seek(0)
    record = file.read(_HARMLESS_AT).rstrip()
    return Mark(*loads(record[8:].decode())) if record[:8] == b"%08x" % zlib.crc32(record[8:]) else None


def _forget_deleted_temporary_logs() -> None:
    for path in state_path("temporary").glob("*"):
        if (place := path.read_bytes()[_PLACE_AT:]) and not os.path.exists(os.path.dirname(place)):
            path.unlink()


def _is_temporary(place: str) -> bool:
    return Path(place).is_relative_to(_temporary_folder())


def _temporary_folder() -> Path:
    return Path(os.path.realpath(tempfile.gettempdir()))


def state_path(name: str) -> Path:
    """The path of a file or a folder in this host's state folder."""
    return Path(os.environ.get(FOLDER_VARIABLE) or user_state_path("responses-workflow", appauthor=False)) / name


def _name(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
