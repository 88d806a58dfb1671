"""A real engine on an event loop of its own, which a simulation steps, freezes and crashes through its probe."""

import sqlite3
import time
from contextlib import suppress
from threading import Condition

import psycopg
from sqlalchemy.exc import OperationalError

from tests.proof.world import TIMEOUT
from workflow import AsyncEngine
from workflow.testing.crash import Crash

LEASE = TIMEOUT / 3
# A worker that passes no point for this long, while the other holds a task, is taken to be waiting for it.
# If it was only slow, the two just overlap.
QUIET_SECONDS = 0.25
PATIENCE_SECONDS = 60
# A worker frozen here would hold the database's locks, and nothing else could happen until it thawed.
_HOLDING_LOCKS = ("before commit", "before the tool transactional", "after the tool transactional")


class Worker:
    def __init__(self, portal, agent, url, clock, watch):
        """`watch(worker id, point)` hears of each point as the worker goes on from it."""
        self._portal, self._agent, self._url, self._clock, self._watch = portal, agent, url, clock, watch
        self._engine = self._resuming = self._mishap = None
        self._changed = Condition()
        self._frozen = self._dead = False
        self._points = self._left = 0
        self.doubtful_commits = 0

    def go(self, mishap=None, at="", after=0):
        """Thaw, restart or resume. The `mishap` comes at a point whose name starts with `at`, `after` such points."""
        if self._dead:
            self.close()
        if self._engine is None:
            self._engine = AsyncEngine([self._agent], self._url, lease=LEASE, clock=self._clock, probe=self._probe)
        with self._changed:
            self._mishap, self._at, self._left, self._frozen = mishap, at, after, False
            self._changed.notify_all()
        if self._resuming is None or self._resuming.done():
            self.join()
            self._resuming = self._portal.start_task_soon(self._engine.resume)
            self._resuming.add_done_callback(self._notify)

    def wait_until_still(self, other_holds_a_task):
        """Silence alone proves nothing: on a busy machine, the next move would call off a mishap still to come."""
        give_up_at = time.monotonic() + PATIENCE_SECONDS
        while True:
            with self._changed:
                seen = self._points
                if self._changed.wait_for(lambda: self._frozen or self._dead or self._resuming.done(), QUIET_SECONDS):
                    return
            if seen == self._points and other_holds_a_task():
                return
            assert time.monotonic() < give_up_at, "a worker hangs, and not because of the other"

    @property
    def id(self):
        return self._engine and self._engine.store.writer.id

    def join(self):
        resuming, self._resuming = self._resuming, None
        if resuming:
            with suppress(Crash):
                resuming.result(PATIENCE_SECONDS)

    def close(self):
        with self._changed:
            self._mishap, self._frozen = None, False
            self._changed.notify_all()
        if self._engine:
            self._portal.start_task_soon(self._engine.close).result(PATIENCE_SECONDS)
        self.join()
        self._engine, self._dead = None, False

    def _notify(self, _):
        with self._changed:
            self._changed.notify_all()

    def _probe(self, point):
        with self._changed:
            self._points += 1
            mishap = self._mishap_at(point)
            self._dead |= mishap == "crash"
            self._frozen |= mishap == "freeze"
            self._changed.notify_all()
            if not self._dead and point not in _HOLDING_LOCKS:
                self._changed.wait_for(lambda: not self._frozen)
            if self._dead:
                raise Crash(point)
            worker = self.id
        self._watch(worker, point)
        if mishap == "doubt":
            self.doubtful_commits += 1
            raise self._lost_connection()

    def _mishap_at(self, point):
        if self._mishap is None or not point.startswith(self._at):
            return None
        self._left -= 1
        if self._left >= 0 or (self._mishap == "doubt" and not point.endswith(" commit")):
            return None
        mishap, self._mishap = self._mishap, None
        return mishap

    def _lost_connection(self):
        """What a driver raises when it cannot say whether a commit went through."""
        if self._url.startswith("sqlite"):
            cause = sqlite3.OperationalError("database is locked")
            cause.sqlite_errorcode = sqlite3.SQLITE_BUSY
        else:
            cause = psycopg.OperationalError("server closed the connection unexpectedly")
        return OperationalError("COMMIT", None, cause)
