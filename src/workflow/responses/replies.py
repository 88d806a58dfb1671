"""Turns what came back from a request into steps. Nothing is run from a response that is not whole."""

from dataclasses import dataclass
from typing import Any

from workflow.core.codes import Failure, NoReplyCause
from workflow.core.text import Json, dumps, is_name, label, loads, storable, too_deep
from workflow.log.steps import Kind, Step
from workflow.loop.recovery import MAX_REQUEST_FAILURES, backoff_seconds
from workflow.loop.state import Ending, State

# Models make a handful of calls in a turn. Thousands is a runaway generation.
MAX_CALLS_PER_RESPONSE = 1000
MAX_MESSAGE_CHARS = 2000
_FIRST_BACKOFF_SECONDS = 0.5
_MAX_TOKENS = 2**31 - 1

TRANSIENT_API_CODES = ("server_error", "server_is_overloaded", "rate_limit_exceeded", "vector_store_timeout")
# The definition holds these once, and the echo of `tools` can hold credentials.
_ECHOES = ("tools", "instructions")
_WAYS_ON = {
    "context_length_exceeded": "A retry keeps every tool result and lets the server drop the oldest items.",
    "invalid_encrypted_content": "A retry keeps every tool result and leaves the encrypted items out.",
}


@dataclass(frozen=True, slots=True)
class ModelReply:
    """A response object in any status. `output` is known to be a list of objects."""

    wire: Json
    request_id: str | None = None

    @property
    def pending(self) -> bool:
        return self.wire.get("status") in ("queued", "in_progress")


@dataclass(frozen=True, slots=True)
class NoReply:
    cause: NoReplyCause
    message: str
    api_code: str | None = None
    http_status: int | None = None
    request_id: str | None = None
    retry_after: float | None = None
    may_have_run: bool = True
    partial: list[Json] | None = None


def parts(item: Json) -> list[Json]:
    content = item.get("content") if item.get("type") == "message" else None
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def answer_parts(output: list[Json]) -> list[Json]:
    """The parts of the last message that is not commentary."""
    for item in reversed(output):
        if item.get("type") == "message" and item.get("phase") in (None, "final_answer"):
            return parts(item)
    return []


def answer_text(output: list[Json]) -> str | None:
    text = "".join(part["text"] for part in answer_parts(output) if isinstance(part.get("text"), str))
    return text if text.strip() else None


def field_of(holder: Any, name: str) -> Any:
    """A field of something that ought to be an object."""
    return holder.get(name) if isinstance(holder, dict) else None


def brief(message: object) -> str:
    return storable(str(message)[:MAX_MESSAGE_CHARS])


def steps_for_reply(state: State, reply: ModelReply, now: float) -> list[Step]:
    wire = {name: value for name, value in reply.wire.items() if name not in _ECHOES}
    usage = wire.get("usage")
    step = _outcome(state, Kind.RESPONSE, label(wire.get("status")), reply.request_id)
    step.response_id, step.name = label(wire.get("id")), label(wire.get("model"))
    step.input_tokens, step.output_tokens = _tokens(usage, "input_tokens"), _tokens(usage, "output_tokens")
    step.content, step.parsed = dumps(wire), wire
    asked = [item for item in wire["output"] if item.get("type") in ("function_call", "mcp_approval_request")]
    fault = _fault(state, wire, asked)
    if fault is None:
        return [step, *(_call_step(step, item) for item in asked)]
    api_code = label(field_of(wire.get("error"), "code"))
    step.facts = {"unusable": True, "api_code": api_code, "in_doubt": step.operation_id is not None}
    step.message = _explained(fault.message, api_code)
    if api_code in TRANSIENT_API_CODES and state.request_failures + 1 < MAX_REQUEST_FAILURES:
        step.facts["retry_at"] = now + _backoff(state)
    else:
        step.code = fault.code
    return [step]


def step_for_no_reply(state: State, miss: NoReply, now: float) -> Step:
    fault = miss.cause
    uses_server_history = state.request is not None and state.request.fact("history") is not None
    if fault is NoReplyCause.DIVERGED and (state.rebuilt_history or not uses_server_history):
        fault = NoReplyCause.REJECTED
    step = _outcome(state, Kind.REQUEST_FAILED, fault, miss.request_id)
    step.message = _explained(miss.message, miss.api_code)
    step.content = dumps({"partial_output": miss.partial}) if miss.partial else None
    facts: Json = {"api_code": label(miss.api_code), "http_status": miss.http_status}
    facts["in_doubt"] = step.operation_id is not None and miss.may_have_run
    if fault is NoReplyCause.REJECTED:
        step.code = Failure.REQUEST_REJECTED
    elif fault is NoReplyCause.TRANSIENT and state.request_failures + 1 >= MAX_REQUEST_FAILURES:
        step.code = Failure.MODEL_UNAVAILABLE
    elif fault is NoReplyCause.TRANSIENT:
        facts["retry_at"] = now + max(_backoff(state), miss.retry_after or 0.0)
    elif fault is NoReplyCause.DIVERGED:
        # A response can be unreadable for a moment after it was made, so it gets one more try.
        lagging = miss.api_code == "previous_response_not_found" and not state.request_failures
        facts |= {"retry_at": now + _backoff(state)} if lagging else {"rebuild": True}
    elif miss.retry_after:
        facts["retry_at"] = now + miss.retry_after
    step.facts = {name: value for name, value in facts.items() if value}
    return step


def _outcome(state: State, kind: Kind, status: str | None, request_id: str | None) -> Step:
    return Step(
        kind,
        turn=state.turn + 1,
        attempt=state.request_attempt,
        operation_id=state.request.operation_id if state.request else None,
        response_id=state.response_id,
        request_id=label(request_id),
        status=status,
    )


def _backoff(state: State) -> float:
    return backoff_seconds(state.request_failures + 1, state.task_id, _FIRST_BACKOFF_SECONDS)


def _explained(message: str, api_code: str | None) -> str:
    return f"{brief(message)} {_WAYS_ON.get(api_code or '', '')}".strip()


def _tokens(usage: Any, name: str) -> int | None:
    count = field_of(usage, name)
    return count if type(count) is int and 0 <= count <= _MAX_TOKENS else None


def _id_of(item: Json) -> Any:
    return item.get("call_id" if item["type"] == "function_call" else "id")


def _fault(state: State, wire: Json, asked: list[Json]) -> Ending | None:
    status = wire.get("status")
    if status == "incomplete":
        reason = field_of(wire.get("incomplete_details"), "reason")
        return Ending(Failure.RESPONSE_INCOMPLETE, f"The response was cut short: {reason}.")
    if status != "completed":
        message = field_of(wire.get("error"), "message")
        return Ending(Failure.RESPONSE_FAILED, message or f"The response has the status {status}.")
    for item in wire["output"]:
        if item.get("type") == "message" and item.get("status") == "incomplete":
            return Ending(Failure.RESPONSE_INCOMPLETE, "A message in the response was cut short.")
        for part in parts(item):
            if part.get("type") == "refusal":
                return Ending(Failure.MODEL_REFUSED, str(part.get("refusal")))
    if not asked and not (state.open_calls or state.history.outbox) and answer_text(wire["output"]) is None:
        return Ending(Failure.EMPTY_ANSWER, "The response holds neither a call nor an answer.")
    return _fault_in_calls(state, asked)


def _fault_in_calls(state: State, asked: list[Json]) -> Ending | None:
    if len(asked) > MAX_CALLS_PER_RESPONSE:
        return Ending(Failure.RESPONSE_FAILED, f"The response holds more than {MAX_CALLS_PER_RESPONSE} calls.")
    seen: set[str] = set()
    for item in asked:
        call_id = _id_of(item)
        if not (is_name(call_id) and isinstance(item.get("name"), str) and isinstance(item.get("arguments"), str)):
            return Ending(Failure.RESPONSE_FAILED, "A call in the response lacks a usable id, name or arguments.")
        if item.get("status") in ("incomplete", "in_progress"):
            return Ending(Failure.RESPONSE_INCOMPLETE, f"The call {call_id} was cut short.")
        if call_id in seen or call_id in state.calls or call_id in state.inherited_call_ids:
            return Ending(Failure.DUPLICATE_CALL_ID, f"The model used the call_id {call_id} twice.")
        seen.add(call_id)
    return None


def _call_step(response: Step, item: Json) -> Step:
    hosted = item["type"] != "function_call"
    step = Step(
        Kind.MCP_APPROVAL_REQUEST if hosted else Kind.FUNCTION_CALL,
        turn=response.turn,
        call_id=_id_of(item),
        response_id=response.response_id,
        item_id=label(item.get("id")),
        name=label(f"{item.get('server_label')}.{item['name']}" if hosted else item["name"]),
        facts={"detached": True} if item.get("async") is True else None,
    )
    arguments = item["arguments"]
    try:
        whole = not too_deep(loads(arguments), arguments)
    except ValueError:
        whole = False
    # Content is always JSON, so arguments that are not go in as one JSON string.
    step.content, step.status = (storable(arguments), None) if whole else (dumps(arguments), "malformed")
    return step
