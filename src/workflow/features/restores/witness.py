"""What a host remembers of each log, outside the database, so that a restore does not take it back too.

Safety against a crash never depends on it. Nothing here is synced, and a folder that cannot be used stops nothing.
"""

import hashlib
import os
import tempfile
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from platformdirs import user_state_path

from workflow.common.errors import DatabaseError
from workflow.common.text import dumps, loads
from workflow.database.connections import Database
from workflow.features.restores import witness

FOLDER_VARIABLE = "WORKFLOW_STATE_DIR"

_MARK_BYTES = 512


class Mark(NamedTuple):
    """A commit that was seen to be stored."""

    writer: str
    commits: int
    at: float
    epoch: int
    timeline: int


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
                file.seek(_MARK_BYTES)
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
        if self._file:
            body = dumps(mark).encode()
            with suppress(OSError):
                self._file.seek(0)
                self._file.write((b"%08x%b" % (zlib.crc32(body), body)).ljust(_MARK_BYTES))


def note_apps(apps: Iterable[str], url: str) -> None:
    for app in apps:
        with suppress(OSError):
            if url not in (known := logs_of([app])):
                state_path("apps").mkdir(mode=0o700, parents=True, exist_ok=True)
                (state_path("apps") / _name(app)).write_text(dumps([*known, url]), encoding="utf-8")


def logs_of(apps: Iterable[str]) -> list[str]:
    """The URLs of the logs that these apps have used from this host, less the files that are gone."""
    found: list[str] = []
    for app in apps:
        with suppress(OSError, ValueError):
            found += loads((state_path("apps") / _name(app)).read_text(encoding="utf-8"))
    paths = {url: url.removeprefix("sqlite:///") for url in found}
    return [url for url, path in paths.items() if path == url or os.path.exists(path)]


def _mark_in(file: BinaryIO) -> Mark | None:
    """None for a record that is new, or that another process is half way through writing."""
    file.seek(0)
    record = file.read(_MARK_BYTES).rstrip()
    return Mark(*loads(record[8:].decode())) if record[:8] == b"%08x" % zlib.crc32(record[8:]) else None


def _forget_deleted_temporary_logs() -> None:
    for path in state_path("temporary").glob("*"):
        if (place := path.read_bytes()[_MARK_BYTES:]) and not os.path.exists(os.path.dirname(place)):
            path.unlink()


def _is_temporary(place: str) -> bool:
    return Path(place).is_relative_to(os.path.realpath(tempfile.gettempdir()))


def state_path(name: str) -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or user_state_path("responses-workflow", appauthor=False)) / name


def _name(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def refuse_second_file(database: Database, apps: Collection[str]) -> None:
    if database.is_relative and not _in_a_test() and (others := witness.logs_of(apps)):
        raise DatabaseError(
            f"There is no log in {database}, but this app has one in {others[-1]}. A blank log would repeat its side "
            "effects. Name that one by its full URL. To start a second log on purpose, "
            f"run: workflow db upgrade --db {database}"
        )


def note_use(database: Database, apps: Collection[str]) -> None:
    if not _in_a_test():
        witness.note_apps(apps, str(database))


def _in_a_test() -> bool:
    """Tests make one log after another for the same app, and mean to."""
    return "PYTEST_CURRENT_TEST" in os.environ
