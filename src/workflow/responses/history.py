"""The conversation as the API takes it back, rebuilt from the log."""

from dataclasses import dataclass, field
from typing import Any

from workflow.core.codes import CallError
from workflow.core.text import Json, dumps
from workflow.ledger import envelope

_OPAQUE = ("reasoning", "compaction")
_HOSTED_READS = ("file_search_call", "web_search_call", "code_interpreter_call")


def replayable(item: Json) -> Json:
    """An output item less the few fields that the API emits but refuses as input."""
    kind = item.get("type")
    kept = {name: value for name, value in item.items() if name != "created_by"}
    if kind == "reasoning":
        kept.pop("status", None)
    elif kind == "function_call" and kept.get("id") is None:
        kept.pop("id", None)
    elif kind == "shell_call_output" and isinstance(kept.get("output"), list):
        kept["output"] = [replayable(chunk) if isinstance(chunk, dict) else chunk for chunk in kept["output"]]
    return kept


@dataclass(slots=True)
class History:
    # Each item is stamped with the step that put it before the server: its first request, or its response.
    items: list[tuple[int, Json]] = field(default_factory=list)
    # What the next request adds, with the step that sets its place.
    outbox: list[tuple[int, Json]] = field(default_factory=list)
    start: int = 0  # a compaction item here stands for everything before it
    answered_seq: int = 0  # the last usable response
    # What the server is known to hold, up to answered_seq:
    previous_response_id: str | None = None
    conversation: str | None = None
    conversation_is_empty: bool = True
    conversation_in_doubt: bool = False
    truncate: bool = False

    def add(self, place: int, item: Json) -> None:
        self.outbox.append((place, item))

    def send(self, seq: int) -> None:
        self.outbox.sort(key=lambda entry: entry[0])
        self.items += [(seq, item) for _, item in self.outbox]
        self.outbox.clear()

    def receive(self, seq: int, output: list[Json], *, calls_open: bool) -> None:
        self.answered_seq = seq
        end = len(output)
        while end and output[end - 1].get("type") == "reasoning":
            end -= 1  # the API refuses reasoning that nothing follows
        for item in output[:end]:
            kind = item.get("type")
            # Cutting between a call and its output would orphan the output.
            if kind == "compaction" and not calls_open:
                self.start = len(self.items)
            calls_open = calls_open or kind in ("function_call", "mcp_approval_request")
            self.items.append((seq, replayable(item)))

    @property
    def unanswered(self) -> bool:
        """Whether there is anything that the model has not yet responded to."""
        return bool(self.outbox) or (bool(self.items) and self.items[-1][0] > self.answered_seq)

    def after(self, seq: int) -> list[Json]:
        return [item for stamp, item in self.items[self.start :] if stamp > seq]

    def last_answered_id(self) -> Any:
        return next((item.get("id") for stamp, item in reversed(self.items) if stamp <= self.answered_seq), None)

    def pending_approvals(self) -> list[Json]:
        """Approvals of hosted calls that the server will act on when it gets the next request."""
        unsent = [item for _, item in self.outbox]
        return [
            item
            for item in unsent + self.after(self.answered_seq)
            if item.get("type") == "mcp_approval_response" and item.get("approve")
        ]

    def forget_server(self) -> None:
        self.previous_response_id = self.conversation = None
        self.conversation_is_empty, self.conversation_in_doubt = True, False

    def drop_encrypted(self) -> None:
        """Leave out reasoning and compaction, and the ids that tie other items to them."""
        self.forget_server()
        self.start = 0
        self.items = [(stamp, _untied(item)) for stamp, item in self.items if item.get("type") not in _OPAQUE]

    def inherited(self, not_run: str) -> "History":
        """The start of a follow-up task. Its stamps lie before the follow-up's own steps."""
        items = [item for _, item in self.items + sorted(self.outbox, key=lambda entry: entry[0])]
        withdrawn = {id(item) for item in self.pending_approvals()}
        # An approval is for its own task. Sent again here, it could run the hosted call a second time.
        items = [{**item, "approve": False} if id(item) in withdrawn else item for item in items]
        return History([(1, item) for item in items + self._declined(not_run)], start=self.start, answered_seq=1)

    def _declined(self, message: str) -> list[Json]:
        """Outputs for the calls of a response that came after its task was cancelled. None of them ran."""
        if self.unanswered or self.answered_seq <= 1:
            return []
        code, outputs = CallError.TOOL_EXECUTION_FAILED, list[Json]()
        for item in self.after(self.answered_seq - 1):
            if item.get("type") == "function_call":
                output = envelope.failure(code, message, code.retryable, call_id=None)
                outputs.append({"type": "function_call_output", "call_id": item.get("call_id"), "output": output})
            elif item.get("type") == "mcp_approval_request":
                denial = {"type": "mcp_approval_response", "approval_request_id": item.get("id"), "approve": False}
                outputs.append(denial)
        return outputs


def _untied(item: Json) -> Json:
    kind = item.get("type")
    if kind in _HOSTED_READS:
        # The API takes these only with their id, so what they found goes as text.
        return {"type": "message", "role": "assistant", "content": dumps(_without_id(item))}
    if kind == "message" and item.get("role") == "assistant" and isinstance(item.get("content"), list):
        # With no id it must take the form of an input message.
        text = "".join(str(part.get("text") or "") for part in item["content"] if isinstance(part, dict))
        return {name: item[name] for name in ("type", "role", "phase") if item.get(name)} | {"content": text}
    return _without_id(item) if kind in ("message", "function_call") else item


def _without_id(item: Json) -> Json:
    return {name: value for name, value in item.items() if name != "id"}
