"""Holds a batch's tasks to its limits while they run. The limits are in the log, so they bind every process."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

from workflow.database.store import Store
from workflow.features.batches import named_batches
from workflow.features.batches.named_batches import BatchRow, Booking
from workflow.loop.state import State
from workflow.runtime.runs import Stop

# How soon a running task hears of a pause or of new limits.
_REREAD_SECONDS = 0.5
_FIRST_GUESS_TOKENS = 1000.0
_BATCHES_REMEMBERED = 1000


class KnownBatches:
    """What one process has lately read of the batches whose tasks it runs."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.surplus_tokens: defaultdict[str, float] = defaultdict(float)  # not yet told to the log
        self._rows: dict[str, tuple[float, BatchRow | None]] = {}
        self._rereading: dict[str, asyncio.Task[BatchRow | None]] = {}

    async def get(self, name: str, *, fresh: bool = False) -> BatchRow | None:
        read_at, row = self._rows.get(name, (float("-inf"), None))
        if not fresh and time.monotonic() - read_at > _REREAD_SECONDS:
            if name not in self._rereading:  # one read serves every task in flight
                self._rereading[name] = asyncio.create_task(self._read(name))
                self._rereading[name].add_done_callback(lambda _: self._rereading.pop(name))
            row = await asyncio.shield(self._rereading[name])
        # A hold is always checked again, or a task that was claimed just after it ended would be given up.
        return await self._read(name) if fresh or (row and row.hold) else row

    async def _read(self, name: str) -> BatchRow | None:
        read_at = time.monotonic()
        row = (await self.store.read_async(lambda connection: named_batches.read(connection, [name]))).get(name)
        if len(self._rows) >= _BATCHES_REMEMBERED:
            self._rows.clear()
        self._rows[name] = read_at, row
        return row


class BatchGate:
    """One task's way past its batch's limits."""

    def __init__(self, known: KnownBatches, name: str, commit: Callable[[], Awaitable[None]]) -> None:
        self._known, self._name, self._commit = known, name, commit
        self.delivery: str | None = None
        self._booked_for: tuple[int, int] | None = None  # a turn, and the attempts made in it
        self._booked_at = 0.0
        self._tokens_expected: float | None = None  # the task's total, once the booked request is answered

    async def hold(self) -> Stop | None:
        """Why the task may start nothing new."""
        row = await self._known.get(self._name)
        self.delivery = row.delivery if row else None
        return Stop(*row.hold) if row and row.hold else None

    async def before_request(self, state: State, *, is_paced: bool) -> Stop | float | None:
        """Why the request may not be sent, or when to ask again, or None if it may go now."""
        row, store = await self._known.get(self._name), self._known.store
        if row is None or not (row.has_budget or row.has_rate):
            return None
        await self._commit()  # the task's last response counts too
        if row.has_rate and is_paced:
            if self._booked_for != (state.turn, state.request_attempt) and (again_at := await self._book(row, state)):
                return again_at
            if store.clock.now() < self._booked_at:
                return self._booked_at
        row = await self._known.get(self._name, fresh=row.has_budget)
        return Stop(*row.hold) if row and row.hold else None

    def settle(self, state: State) -> None:
        """Note what the booked request really used, for the next booking in this process to pass on."""
        if self._tokens_expected is not None and self._booked_for != (state.turn, state.request_attempt):
            self._known.surplus_tokens[self._name] += state.input_tokens + state.output_tokens - self._tokens_expected
            self._tokens_expected = None

    async def _book(self, row: BatchRow, state: State) -> float | None:
        self.settle(state)
        store, surplus = self._known.store, self._known.surplus_tokens.pop(self._name, 0.0)
        tokens = row.tokens / row.responses if row.responses else _FIRST_GUESS_TOKENS
        booking = Booking(self._name, store.clock.now(), tokens, surplus)
        booked = await store.writer.submit_async(named_batches.book, booking)
        if not booked.is_granted:
            self._known.surplus_tokens[self._name] += surplus
            return booked.at
        self._booked_for, self._booked_at = (state.turn, state.request_attempt), booked.at
        self._tokens_expected = state.input_tokens + state.output_tokens + tokens
        return None
