"""A seal's file: a line of JSON that describes it, a line for each page of rows, and a line that sums them up."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

from sqlalchemy import Engine, Table, select

from workflow.audit.seal.digests import CONSTANT, Digests, key_of, todays_columns, views
from workflow.common.errors import Command, InputError
from workflow.common.text import Json
from workflow.database.connections import Database
from workflow.database.snapshots import snapshot, snapshots
from workflow.database.tables import events, identity, operations, steps, tasks
from workflow.store.tasks import PAGE

FORMAT = 1
_LONGEST_HEADER = 100_000


@dataclass(frozen=True, slots=True)
class Seal:
    """A seal that was written. Whoever holds its `digest` can tell whether the file is still the one that was made."""

    digest: str
    sealed_at: str
    tasks: int
    steps: int
    operations: int


def write_seal(database: Database, path: Path) -> Seal:
    """Write a seal to a new file. It never replaces a file, and leaves none if it fails.

    Each page is read in a snapshot of its own, so that workers may go on.
    """
    try:
        with path.open("x", encoding="ascii", newline="\n") as file:
            try:
                counts, whole, sealed_at = Counter[str](), sha256(), datetime.now(UTC).isoformat(timespec="seconds")
                for entry in _entries(database, sealed_at, counts):
                    whole.update((line := json.dumps(entry, separators=(",", ":"))).encode())
                    file.write(f"{line}\n")
                file.write(json.dumps({"digest": whole.hexdigest()}) + "\n")
                file.flush()
                os.fsync(file.fileno())
            except BaseException:
                path.unlink()
                raise
    except FileExistsError:
        raise InputError(f"{path} exists, and an earlier seal is evidence. Give a new name.") from None
    except OSError as error:
        raise InputError(f"Cannot write the seal {path}: {error.strerror}. Give another place.") from None
    return Seal(whole.hexdigest(), sealed_at, *(counts[table.name] for table in (tasks, steps, operations)))


class SealFile:
    """A seal to read. It is checked whole first, so that damage to it is never taken for damage to the log."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header, self.digest = self._checked()

    @property
    def sealed_at(self) -> float:
        """When its first page was read, in Unix seconds."""
        return datetime.fromisoformat(self.header["sealed_at"]).timestamp()

    def pages(self) -> Iterator[tuple[str, list[Any]]]:
        """Each page's table, and the digests of its rows."""
        for entry in map(json.loads, self._lines()):
            if "table" in entry:
                yield entry["table"], entry["rows"]

    def _checked(self) -> tuple[Json, str]:
        lines, whole = self._lines(), sha256()
        first = last = next(lines, b"")
        header = _object(first)
        if "workflow_seal" not in header:
            raise InputError(f"{self.path} is not a seal. Give a file that `{Command('seal')}` wrote.")
        if header["workflow_seal"] != FORMAT:
            raise InputError(f"{self.path} was made by a newer release. Upgrade the package.")
        for line in lines:
            whole.update(last)
            last = line
        if _object(last).get("digest") != whole.hexdigest():
            raise InputError(f"The seal {self.path} was cut short or changed. Use another copy of it.")
        return header, whole.hexdigest()

    def _lines(self) -> Iterator[bytes]:
        """The file's lines, without the line ends and the byte-order mark that mail and editors change or add."""
        try:
            with self.path.open("rb") as file:
                yield file.readline(_LONGEST_HEADER).removeprefix(b"\xef\xbb\xbf").strip()
                yield from filter(None, map(bytes.strip, file))
        except OSError as error:
            raise InputError(f"Cannot read the seal {self.path}: {error.strerror}. Check its name.") from None


def _object(line: bytes) -> Json:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _entries(database: Database, sealed_at: str, counts: Counter[str]) -> Iterator[Json]:
    digests = Digests(columns := todays_columns())
    with snapshots(database) as engine:
        with snapshot(engine) as connection:
            log, (worded_by, shown) = connection.scalar(select(identity.c.id)), views(connection)
        described = {"sealed_at": sealed_at, "log": log, "columns": columns, "views": shown, "views_of": worded_by}
        yield {"workflow_seal": FORMAT, **described}
        for table in (tasks, operations, events, *CONSTANT):
            for rows in _pages(engine, table, digests):
                counts[table.name] += len(rows)
                counts[steps.name] += sum(len(row.steps) for row in rows) if table is tasks else 0
                yield {"table": table.name, "rows": rows}


def _pages(engine: Engine, table: Table, digests: Digests) -> Iterator[list[Any]]:
    key, keys = key_of(table), list[Any]()
    first = select(key).order_by(key).limit(PAGE)
    while True:
        with snapshot(engine) as connection:
            keys = list(connection.scalars(first.where(key > keys[-1]) if keys else first))
            rows = digests.rows(connection, table, keys)
        if not keys:
            return
        yield rows
