"""A batch's progress on stderr: a bar on a terminal, and a line now and then anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from workflow.cli import hints
from workflow.cli.terminal import note
from workflow.features.batches.summary import BatchProgress

# Shows that a run is alive without filling a log overnight.
_LINE_SECONDS = 10.0
# A timer or another worker's lease can hold the last rows for minutes, which looks like a hang.
STALL_SECONDS = 15.0


@contextmanager
def showing_progress() -> Iterator[Callable[[BatchProgress], None]]:
    if not sys.stderr.isatty():
        yield _Lines().show
        return
    stall = _Stall()
    with Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as live:

        def show(progress: BatchProgress) -> None:
            bar = ProgressBar(progress.rows, _at_rest(progress))
            live.update(Group(bar, Text(), Text(_describe(progress) + stall.remark(progress))), refresh=True)

        yield show


class _Stall:
    def __init__(self) -> None:
        self._seen, self._since = (0, 0), time.monotonic()

    def remark(self, progress: BatchProgress) -> str:
        now, seen = time.monotonic(), (progress.submitted, _at_rest(progress))
        if seen != self._seen:
            self._seen, self._since = seen, now
        if now - self._since <= STALL_SECONDS:
            return ""
        return f". To see what the rest wait for: {hints.command('resume', '--dry-run')}"


class _Lines:
    def __init__(self) -> None:
        self._shown_at = float("-inf")
        self._ended = False
        self._stall = _Stall()

    def show(self, progress: BatchProgress) -> None:
        now, ended = time.monotonic(), _at_rest(progress) == progress.submitted == progress.rows
        remark = self._stall.remark(progress)
        if not self._ended and (ended or now - self._shown_at >= _LINE_SECONDS):
            self._shown_at, self._ended = now, ended
            note(_describe(progress) + remark)


def _at_rest(progress: BatchProgress) -> int:
    return progress.completed + progress.failed + progress.blocked


def _describe(progress: BatchProgress) -> str:
    if progress.submitted < progress.rows:
        return f"Submitting: {progress.submitted:,}/{progress.rows:,} rows"
    left = "?" if progress.seconds_left is None else timedelta(seconds=round(progress.seconds_left))
    return (
        f"{_at_rest(progress):,}/{progress.rows:,} rows ({progress.failed:,} failed, {progress.blocked:,} blocked), "
        f"{progress.rows_per_second:,.1f} rows/s, {progress.tokens:,} tokens, {left} left"
    )
