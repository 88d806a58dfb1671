"""Paces requests by what a provider's `x-ratelimit-*` headers say is left.

Workers share a quota without knowing of each other, since each reads the same level. While much is left, nobody
waits. Below that, each sends more slowly the less there is, until together they take what flows back in. The level
then rests above zero, so nothing is refused, and below full, so nothing goes unused.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

_HEADERS = {
    kind: [f"x-ratelimit-{name}-{kind}" for name in ("limit", "remaining", "reset")]
    for kind in ("requests", "tokens", "project-tokens")
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,12})?)(ms|[smhd])")
_USUAL_WINDOW_SECONDS = 60.0
# Pacing starts when what is left would flow back in this time, so a daily quota is not rationed from its half.
_RESERVE_SECONDS = 30.0
# Between replies, other workers are taken to use most of what flows back in.
_OWN_PART_OF_REFILL = 0.25
# A wrong header must not hold a client for long. The next reply corrects it.
_LONGEST_WAIT_SECONDS = 60.0


@dataclass(slots=True)
class _Bucket:
    limit: float
    left: float  # at `read_at`, less what this process has sent since
    refill: float  # in a second
    read_at: float

    def delay(self, cost: float, sent_at: float, now: float) -> float:
        refilled = (now - self.read_at) * self.refill
        level = self.left + refilled * _OWN_PART_OF_REFILL
        share = max(level - cost, 0.0) / min(self.limit / 2, self.refill * _RESERVE_SECONDS)
        if share >= 1:
            return 0.0
        spacing = cost / (self.refill * share**2) if share else math.inf
        return min(
            sent_at + min(spacing, _LONGEST_WAIT_SECONDS) - now, (self.limit - self.left - refilled) / self.refill
        )


class Quota:
    """Of one key for one model."""

    def __init__(self) -> None:
        self._buckets: dict[str, _Bucket] = {}
        self._sent_at = -math.inf

    def read(self, headers: Mapping[str, str], now: float) -> None:
        headers = dict(headers.items())  # a look-up in the client's own class reads every header
        for kind, (limit_name, left_name, reset_name) in _HEADERS.items():
            if (limit := _number(headers.get(limit_name))) and (left := _number(headers.get(left_name))) is not None:
                full_in = _duration(headers.get(reset_name, ""))
                refill = (limit - left) / full_in if full_in and left < limit else limit / _USUAL_WINDOW_SECONDS
                self._buckets[kind] = _Bucket(limit, left, refill, now)

    def delay(self, tokens: float, now: float) -> float:
        """Until a request of this size may go. It shrinks faster than time passes, so ask again soon."""
        buckets = self._buckets.items()
        return max((each.delay(_cost(kind, tokens), self._sent_at, now) for kind, each in buckets), default=0.0)

    def take(self, tokens: float, now: float) -> None:
        self._sent_at = now
        for kind, bucket in self._buckets.items():
            bucket.left -= _cost(kind, tokens)


def _cost(kind: str, tokens: float) -> float:
    return 1.0 if kind == "requests" else tokens


def _number(text: str | None) -> int | None:
    """None for the -1 that some servers send."""
    return int(text) if text and text.isdecimal() and len(text) < 16 else None


def _duration(text: str) -> float:
    """Such as `6m0s`, or bare seconds."""
    if seconds := _number(text):
        return seconds if seconds <= _SECONDS["d"] else 0.0  # more is a date
    return sum(float(count) * _SECONDS[unit] for count, unit in _DURATION.findall(text))
