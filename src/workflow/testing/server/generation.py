"""One response over time: in progress, then finished or cancelled, and streamed to whoever follows it."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress

from workflow.testing.script import Fault, Hold, Json
from workflow.testing.server.events import TEXT_DELTA, events_of, unfinished
from workflow.testing.server.wire import Connection


class Generation:
    """One response while it is being made.

    The outcome is known from the start; a delay or a hold only keeps it from being seen.
    """

    def __init__(self, final: Json, *, streamed: bool, pace: float, on_end: Callable[[bool], None]) -> None:
        self.final = final
        self.response = unfinished(final, "in_progress")
        self.events = events_of(final, by_word=bool(pace)) if streamed else []
        self.hold: Hold | None = None
        self.ended = asyncio.Event()
        self._pace, self._on_end = pace, on_end
        self._visible = 3 if final["background"] else 2

    def start(self, delay: float, hold: Hold | None) -> None:
        loop = asyncio.get_running_loop()

        def finish_after_delay() -> None:
            if delay:
                loop.call_later(delay, self.finish)
            else:
                self.finish()

        def on_release(_: Future[None]) -> None:
            with suppress(RuntimeError):  # The server may have stopped by now.
                loop.call_soon_threadsafe(finish_after_delay)

        if hold is None or len(hold.response_ids) >= hold.count:
            finish_after_delay()
            return
        self.hold = hold
        if hold.after_events is not None:
            self._visible = self._before_terminal(hold.after_events)
        hold.response_ids.append(self.final["id"])
        hold.released.add_done_callback(on_release)
        if len(hold.response_ids) == hold.count:
            # Deferred, so that the handler sends what it can before the test hears of it.
            loop.call_soon(hold.arrived.set)

    def finish(self) -> None:
        if not self.ended.is_set():
            self.response, self._visible = self.final, len(self.events)
            self._end(finished=True)

    def cancel(self) -> None:
        if not self.ended.is_set():
            self.response = unfinished(self.final, "cancelled")
            self._end(finished=False)

    def _end(self, *, finished: bool) -> None:
        self._on_end(finished)
        self.ended.set()

    def _before_terminal(self, count: int) -> int:
        return min(len(self.events[:count]), len(self.events) - 1)

    async def stream(self, connection: Connection, start: int, fault: Fault | None, headers: Mapping[str, str]) -> None:
        kind = fault.kind if fault else None
        events = self.events
        if fault and kind == "empty_output":
            events = [*events[:-1], {**events[-1], "response": {**self.final, "output": []}}]
        elif fault:
            events = events[: self._before_terminal(fault.after + start if fault.after >= 0 else fault.after)]
        connection.start_stream(headers)
        for event in events[start:]:
            if event["sequence_number"] >= self._visible:
                await self.ended.wait()
            if event["sequence_number"] < self._visible:
                if self._pace and event["type"] == TEXT_DELTA:
                    await asyncio.sleep(self._pace)
                connection.send_event(event)
        if fault and kind == "stream_error":
            if fault.failed_first:
                failed = unfinished(self.final, "failed")
                connection.send_event({"type": "response.failed", "sequence_number": len(events), "response": failed})
            error = {"error": {"type": "server_error", **fault.error}} if fault.nested else fault.error
            connection.send_event({"type": "error", "sequence_number": len(events), **error})
        if kind == "cut_stream":
            connection.transport.close()
        else:
            connection.end_stream()
