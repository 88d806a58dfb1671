"""Time, as an argument.

A wall clock can step, so no single one is believed about how much time has passed. A `Moment` holds a reading of
every clock at hand, and gives the least and the most time that can lie between two of them.
"""

import secrets
import time
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

# A monotonic clock's name begins with this much of the host's boot id, or with this mark if the host gives none.
_BOOT_ID_CHARS, _NO_BOOT_ID = 8, "?"


class Moment(NamedTuple):
    """One instant, as every clock at hand reads it."""

    at: float  # Unix seconds by the database's clock
    boot: str = ""  # names the monotonic clock that gave `ticks`; empty if none was read
    ticks: float = 0.0
    host_at: float | None = None  # this host's wall clock, where the database has a clock of its own

    def plus(self, seconds: float) -> "Moment":
        host_at = None if self.host_at is None else self.host_at + seconds
        return Moment(self.at + seconds, self.boot, self.ticks + seconds, host_at)

    def least_since(self, earlier: "Moment") -> float:
        """The fewest seconds that can have passed. Use it where time must have passed."""
        if self.boot and self.boot == earlier.boot:
            return max(0.0, self.ticks - earlier.ticks)
        return max(0.0, min(self.at - earlier.at, self._second_opinion(earlier)))

    def most_since(self, earlier: "Moment") -> float:
        """The most seconds that can have passed. Use it where time must not have passed."""
        # A monotonic clock stands still while its machine is suspended, so the wall clock is heard too.
        return max(self.at - earlier.at, self._second_opinion(earlier))

    def _second_opinion(self, earlier: "Moment") -> float:
        if not (self.boot and earlier.boot):
            return self.at - earlier.at
        if self.boot == earlier.boot:
            return self.ticks - earlier.ticks
        if self.host_at is not None and earlier.host_at is not None:
            return self.host_at - earlier.host_at
        # From here on it is a SQLite log, which has one host.
        if self.boot.startswith(_NO_BOOT_ID) or earlier.boot.startswith(_NO_BOOT_ID):
            # Whether or not the host has restarted, at least this much has passed.
            return self.ticks - earlier.ticks if self.ticks >= earlier.ticks else self.ticks
        if self.boot[:_BOOT_ID_CHARS] == earlier.boot[:_BOOT_ID_CHARS]:  # a container has shifted one of the clocks
            return self.at - earlier.at
        return self.ticks  # it has restarted, so at least the uptime has passed


class Timer(NamedTuple):
    """A length of time that began at a known moment."""

    start: Moment
    seconds: float

    @property
    def ends_at(self) -> float:
        return self.start.at + self.seconds

    def left(self, now: Moment) -> float:
        """The most that can be left. Zero or less once it has surely run out."""
        return self.seconds - now.least_since(self.start)


class Clock:
    """Unix seconds by the database's clock, so that hosts agree on when things are due."""

    def __init__(self) -> None:
        self._database_minus_ticks: float | None = None

    def now(self) -> float:
        offset = self._database_minus_ticks
        return time.time() if offset is None else time.monotonic() + offset

    def moment(self) -> Moment:
        host_at = None if self._database_minus_ticks is None else time.time()
        return Moment(self.now(), _boot(), time.monotonic(), host_at)

    def read_database(self, its_time: float, asked_ticks: float, answered_ticks: float) -> None:
        """Set this clock by a reading of the database's.

        Move as little as fits the reading, so that a slow round trip does not make the clock jitter.
        """
        offset = self._database_minus_ticks or time.time() - time.monotonic()
        self._database_minus_ticks = min(max(offset, its_time - answered_ticks), its_time - asked_ticks)

    def seconds_until(self, moment: float) -> float:
        """How long to sleep for a task's timer."""
        return max(0.0, moment - self.now())


@cache
def _boot() -> str:
    """A name for this process's monotonic clock.

    Linux gives all processes of one boot the same monotonic clock, unless a container shifts it. Elsewhere a process
    cannot tell which boot it is in, so its name is its own.
    """
    with suppress(OSError):
        boot, shifts = Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/timens_offsets")
        offsets = "".join(shifts.read_text().split()) if shifts.exists() else ""
        return f"{boot[:_BOOT_ID_CHARS]}{zlib.crc32(offsets.encode()):08x}"
    return _NO_BOOT_ID + secrets.token_hex(8)
