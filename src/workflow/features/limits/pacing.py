"""What one process learns across its tasks: how fast a provider may be asked, and what is down."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from workflow.features.limits.quota import Quota

# Three tasks failing from their first try, with no success between, is the provider and not the tasks.
_TASKS_THAT_SHOW_AN_OUTAGE = 3
PROVIDER_OUTAGE_PATIENCE_SECONDS = 8.0
# Limits are per minute, so two minutes of nothing but 429 will not pass by waiting.
THROTTLE_PATIENCE_SECONDS = 120.0
# Failures say nothing about a provider that nobody has wanted to ask since. A request that is slow to fail is no gap.
_STREAK_GOES_STALE_SECONDS = 15.0
# A busy event loop wakes late. Without making that up, a high limit could never be reached.
_CATCH_UP_SECONDS = 0.05
_FIRST_SPACING_SECONDS, _MAX_SPACING_SECONDS = 0.01, 1.0
_MAX_PAUSE_SECONDS = 8.0
# For the rest of a longer pause, tasks give up their slots to those of other clients.
LONGEST_PAUSE_IN_SLOT_SECONDS = 2.0
_FIRST_GUESS_TOKENS = 1000.0


def throttle_seconds(retry_after: float | None, lasted: float) -> float:
    return retry_after or min(0.5 + lasted, _MAX_PAUSE_SECONDS)


@dataclass(slots=True)
class _Rates:
    """Those that the user has set."""

    request_seconds: float
    token_seconds: float
    next_request_at: float = 0.0
    next_tokens_at: float = 0.0


class Pacer:
    """Spaces out the requests of one account."""

    def __init__(
        self,
        requests_per_minute: float | None,
        tokens_per_minute: float | None,
        now: Callable[[], float] = time.monotonic,
        *,
        shares_rates_of: "Pacer | None" = None,
    ) -> None:
        self._now = now
        own = _Rates(*(60 / rate if rate else 0.0 for rate in (requests_per_minute, tokens_per_minute)))
        self._rates: _Rates = shares_rates_of._rates if shares_rates_of else own
        self._quota = Quota()
        self._usual_tokens: float | None = None
        self._next_request_at = self._paused_until = 0.0
        self._spacing = 0.0  # learnt from 429s
        self._queue = asyncio.Lock()
        self.has_succeeded = False
        self._failing: set[str] = set()
        self._failing_since: float | None = None
        self._failed_at = 0.0

    def admit_at_once(self) -> float | None:
        """The tokens reserved for a request that may go now, or None if it must queue."""
        return None if self._queue.locked() or self._delay() > 0 else self._reserve()

    async def admit(self) -> float:
        async with self._queue:
            while (delay := self._delay()) > 0:
                await asyncio.sleep(min(delay, 0.25))  # a response can shorten the wait
            return self._reserve()

    def read(self, headers: Mapping[str, str]) -> None:
        self._quota.read(headers, self._now())

    def used(self, reserved: float, tokens: int) -> None:
        self._rates.next_tokens_at += (tokens - reserved) * self._rates.token_seconds
        if tokens:
            self._usual_tokens = tokens if self._usual_tokens is None else 0.9 * self._usual_tokens + 0.1 * tokens

    def succeeded(self) -> None:
        self.has_succeeded = True
        self._end_streak()
        self._spacing *= 0.9

    def throttled(self, retry_after: float | None) -> float:
        """Slows every task. Returns for how long nothing has succeeded."""
        now = self._now()
        lasted = self._streak(now)
        if now >= self._paused_until:  # the requests that were in flight together count once
            self._spacing = min(max(self._spacing * 2, _FIRST_SPACING_SECONDS), _MAX_SPACING_SECONDS)
        seconds = throttle_seconds(retry_after, lasted)
        self._pause(now, min(seconds, LONGEST_PAUSE_IN_SLOT_SECONDS))
        self._failed_at = now + seconds  # a wait that was asked for does not make the streak stale
        return lasted

    def failed(self, task_id: str | None) -> float:
        """`task_id` is given for a task's first failure. Returns for how long nothing has succeeded."""
        now = self._now()
        lasted = self._streak(now)
        if task_id is not None and not self.is_down:
            self._failing.add(task_id)
        if self.is_down:
            self._pause(now, min(0.5 + lasted, 2.0))
        return lasted

    @property
    def is_down(self) -> bool:
        return len(self._failing) >= _TASKS_THAT_SHOW_AN_OUTAGE

    def _end_streak(self) -> None:
        self._failing_since = None
        self._failing.clear()

    def _streak(self, now: float) -> float:
        if self._failing_since is None:
            self._failing_since = now
        self._failed_at = now
        return now - self._failing_since

    def _pause(self, now: float, seconds: float) -> None:
        self._paused_until = max(self._paused_until, now + seconds)

    def _delay(self) -> float:
        now = self._now()
        return max(self._due_at() - now, self._quota.delay(self._usual_tokens or _FIRST_GUESS_TOKENS, now))

    def _due_at(self) -> float:
        return max(self._next_request_at, self._rates.next_request_at, self._rates.next_tokens_at, self._paused_until)

    def _reserve(self) -> float:
        now, tokens = self._now(), self._usual_tokens or _FIRST_GUESS_TOKENS
        spacing = self._spacing if self._spacing > 0.001 else 0.0
        late = now - self._due_at()
        if min(late, now - self._failed_at) > _STREAK_GOES_STALE_SECONDS:
            self._end_streak()
        due_at = now - late if late < _CATCH_UP_SECONDS else now
        self._next_request_at = due_at + spacing
        self._rates.next_request_at = due_at + self._rates.request_seconds
        self._rates.next_tokens_at = due_at + tokens * self._rates.token_seconds
        self._quota.take(tokens, now)
        return tokens
