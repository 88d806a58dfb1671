"""Time, as an argument."""

import time


class Clock:
    """Unix seconds by the database's clock, so that hosts agree on leases and deadlines."""

    def __init__(self) -> None:
        self._skew = 0.0

    def now(self) -> float:
        return time.time() + self._skew

    def read_database(self, its_time: float, asked_at: float, answered_at: float) -> None:
        """Move as little as fits the reading, so that a slow round trip does not make the clock jitter."""
        self._skew = min(max(self._skew, its_time - answered_at), its_time - asked_at)

    def seconds_until(self, moment: float) -> float:
        """How long to sleep for a task's timer."""
        return max(0.0, moment - self.now())
