"""Gathers a streamed response. Only a terminal event makes it whole, however whole its items look."""

from collections.abc import Callable
from typing import Any

from workflow.common.text import Json
from workflow.responses.replies import field_of

_TERMINAL = ("response.completed", "response.incomplete", "response.failed")


class Gathering:
    def __init__(self, on_id: Callable[[str], None], on_text: Callable[[str], None]) -> None:
        self.response: Any = None
        self.error: Json | None = None
        self._on_id, self._on_text = on_id, on_text
        self._has_id = False
        self._done: list[tuple[int, Json]] = []
        self._open: dict[object, tuple[Json, list[str]]] = {}

    def take(self, event: Any) -> None:
        kind, item = field_of(event, "type"), field_of(event, "item")
        response_id = field_of(field_of(event, "response"), "id")
        if isinstance(response_id, str) and not self._has_id:
            self._has_id = True
            self._on_id(response_id)
        if kind in _TERMINAL:
            self.response = event.get("response")
            if isinstance(self.response, dict) and not self.response.get("output"):
                # Some servers leave it out of the last event. It is whole only if each item was finished.
                is_whole = not (self._open and kind == "response.completed")
                self.response = {**self.response, "output": self._finished()} if is_whole else None
        elif kind == "error" or isinstance(field_of(event, "error"), dict):
            self.error = event["error"] if isinstance(event.get("error"), dict) else event
        elif kind == "response.output_item.added" and isinstance(item, dict):
            self._open[event.get("output_index")] = (item, [])
        elif kind == "response.output_item.done" and isinstance(item, dict):
            self._open.pop(index := event.get("output_index"), None)
            self._done.append((index if isinstance(index, int) else len(self._done), item))
        elif isinstance(delta := field_of(event, "delta"), str):
            if opened := self._open.get(event.get("output_index")):
                opened[1].append(delta)
            if kind == "response.output_text.delta":
                self._on_text(delta)

    def outcome(self) -> Any:
        """The terminal event's response. Azure can fail one with no error, and send that in an event of its own."""
        if self.error and field_of(self.response, "status") == "failed" and not self.response.get("error"):
            return {**self.response, "error": self.error}
        return self.response

    def partial(self) -> list[Json]:
        """What had arrived, for the audit trail alone."""
        cut = [
            {**item, "arguments" if "arguments" in item else "partial_text": "".join(deltas)}
            for item, deltas in self._open.values()
        ]
        return self._finished() + cut

    def _finished(self) -> list[Json]:
        return [item for _, item in sorted(self._done, key=lambda entry: entry[0])]
