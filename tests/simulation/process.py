"""One process of the app: an engine and a ledger of one release, which can be made to crash."""

from contextlib import suppress
from threading import Lock

from workflow import Engine, Ledger

# Long enough that no renewal falls into a story, where it would shift the points at which a crash can come.
LEASE_SECONDS = 3600


class Crash(Exception):
    """Stands for the death of the process."""


class Process:
    def __init__(self, environment, release, url, clock):
        self.release, self.app = release, environment.app(release)
        self.version = self.app.agents[0].version
        self.crash_in = None  # how many more points it reaches: before and after each commit, request and tool
        self.has_crashed = False
        self._lock = Lock()
        options = {"clock": clock, "lease": LEASE_SECONDS, "probe": self._reach}
        self.ledger = Ledger(self.app.ledger_tools, url, lifespan=environment.lifespan, version=self.version, **options)
        self.engine = Engine([*self.app.agents, self.ledger.agent], url, **options)

    def prepare(self):
        self.engine.prepare()
        self.ledger.prepare()

    def accept_changed_keys(self):
        for agent in (*self.app.agents, self.ledger.agent):
            self.engine.accept(agent)

    def close(self):
        for each in (self.engine, self.ledger):
            with suppress(Crash):
                each.close()

    def _reach(self, point):
        """Raises at the chosen point and at every later one, so that nothing more is committed, sent or entered."""
        with self._lock:
            if self.crash_in is not None:
                self.crash_in -= 1
                self.has_crashed = self.has_crashed or self.crash_in <= 0
            if self.has_crashed:
                raise Crash(point)
