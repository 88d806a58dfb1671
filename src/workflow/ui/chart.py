"""Lays out the throughput chart, in percent, so that the drawing stretches and its text does not."""

from dataclasses import dataclass
from itertools import count
from math import ceil
from typing import NamedTuple

from workflow.audit.overview import Bucket

BARS = 60
WINDOWS = {"5m": 300, "15m": 900, "1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}
_TICK_SECONDS = {"5m": 60, "15m": 180, "1h": 900, "6h": 3600, "24h": 6 * 3600, "7d": 2 * 86400, "30d": 6 * 86400}
# A label any further right would be cut off on a phone.
_LAST_TICK = 97


class Segment(NamedTuple):
    series: str
    y: float
    height: float


@dataclass(frozen=True, slots=True)
class Chart:
    window: str
    buckets: list[Bucket]

    @property
    def bucket_seconds(self) -> float:
        return WINDOWS[self.window] / BARS

    @property
    def top(self) -> int:
        """A round number, with a whole half, at or above the tallest bar."""
        tallest = max(sum(bucket[1:]) for bucket in self.buckets)
        rounds = (int(digit * 10**power) for power in count() for digit in (2, 4, 6, 8, 10))
        return next(each for each in rounds if each >= tallest)

    @property
    def ticks(self) -> list[tuple[float, int]]:
        """Each label's place and time. Bars seldom start on a round time, and a label has no room for any other."""
        start, span, step = self.buckets[0].start, WINDOWS[self.window], _TICK_SECONDS[self.window]
        times = range(ceil(start / step) * step, int(start + span * _LAST_TICK / 100), step)
        return [(round(100 * (at - start) / span, 2), at) for at in times]

    def total(self, series: str) -> int:
        return sum(getattr(bucket, series) for bucket in self.buckets)

    def segments(self, bucket: Bucket) -> list[Segment]:
        """The parts of one bar, from the bottom. Errors lie on the axis, where they compare best."""
        found, y, top = [], 100.0, self.top
        for series in ("failed", "with_tool_errors", "clean"):
            if tasks := getattr(bucket, series):
                height = max(100 * tasks / top, 1.5)  # one failure among thousands must still show
                y -= height
                found.append(Segment(series, round(y, 2), round(height, 2)))
        return found


def fitting_window(span: tuple[float, float] | None, now: float) -> str:
    """The shortest window that holds the last hour's work, or else the latest. `span` is the first and last finish."""
    reach = max(min(now - span[0], WINDOWS["1h"]), now - span[1]) if span else 0
    return next((name for name, seconds in WINDOWS.items() if seconds >= reach), "30d")


def start_of(window: str, now: float) -> float:
    """When the window starts. That is on a whole bar, so that bars keep their heights between refreshes."""
    bar = WINDOWS[window] / BARS
    return (now // bar + 1) * bar - WINDOWS[window]
