"""A clock that tests can set."""

from workflow.common.clock import Clock, Moment


class SettableClock(Clock):
    """A clock for `Engine(clock=...)` that runs like the real one, plus whatever was skipped.

    With `skip_waits`, a task that would sleep on a timer moves the clock there instead. That suits one task at a time:
    a skip also passes the deadlines of other tasks' attempts.
    """

    def __init__(self, *, skip_waits: bool = False) -> None:
        super().__init__()
        self.skip_waits = skip_waits
        self._skipped = 0.0

    def now(self) -> float:
        return super().now() + self._skipped

    def moment(self) -> Moment:
        """The present by this clock alone, since a jump of it is time that has really passed."""
        return Moment(self.now())

    def advance(self, seconds: float) -> None:
        self._skipped += seconds

    def set(self, moment: float) -> None:
        self.advance(moment - self.now())

    def seconds_until(self, moment: float) -> float:
        seconds = super().seconds_until(moment)
        if not self.skip_waits:
            return seconds
        self.advance(seconds)
        return 0.0
