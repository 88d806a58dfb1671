"""A step: one append-only row of a task's log."""

from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any

from workflow.core.text import Json, loads

PAYLOAD_VERSION = 1


class Kind(StrEnum):
    SUBMITTED = "submitted"
    RESUMED = "resumed"
    ISOLATED = "isolated"
    CONVERSATION = "conversation"
    REQUEST = "request"
    RESPONSE_STARTED = "response_started"
    RESPONSE = "response"
    REQUEST_FAILED = "request_failed"
    FUNCTION_CALL = "function_call"
    MCP_APPROVAL_REQUEST = "mcp_approval_request"
    MCP_APPROVAL_RESPONSE = "mcp_approval_response"
    TOOL_PLANNED = "tool_planned"
    TOOL_DENIED = "tool_denied"
    TOOL_STARTED = "tool_started"
    TOOL_FINISHED = "tool_finished"
    RECONCILED = "reconciled"
    FUNCTION_CALL_OUTPUT = "function_call_output"
    VALIDATION = "validation"
    MISREPORT = "misreport"
    DECISION = "decision"
    WAITING = "waiting"
    BLOCKED = "blocked"
    RELEASED = "released"
    COMPLETED = "completed"
    FAILED = "failed"


CALLS = (Kind.FUNCTION_CALL, Kind.MCP_APPROVAL_REQUEST)
ENDS_REQUEST = (Kind.RESPONSE, Kind.REQUEST_FAILED)


@dataclass(slots=True)
class Step:
    """Erasing clears `content`, `masked`, `message` and `trace`, so no other field may hold anyone's words."""

    kind: Kind
    seq: int = 0
    at: float = 0.0
    actor: str = ""
    turn: int | None = None
    attempt: int | None = None
    call_id: str | None = None
    operation_id: str | None = None
    response_id: str | None = None
    request_id: str | None = None
    item_id: str | None = None
    name: str | None = None  # of the agent, the model, the tool or the operator's action
    status: str | None = None
    code: str | None = None
    sdk_version: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    facts: Json | None = None  # what the loop needs, beyond the columns
    content: str | None = None  # JSON text from a user, a model or a tool
    masked: str | None = None  # `content` as it may be shown, where that differs
    message: str | None = None  # for people; already masked
    trace: str | None = None  # for `show` alone; already masked
    parsed: Any = None  # `content`, when its writer has it at hand; not stored

    def value(self) -> Any:
        """The content, or None if there is none or it was erased."""
        if self.parsed is None and self.content is not None:
            self.parsed = loads(self.content)
        return self.parsed

    def fact(self, name: str, default: Any = None) -> Any:
        return self.facts.get(name, default) if self.facts else default


STORED_FIELDS = [each.name for each in fields(Step) if each.name != "parsed"]
