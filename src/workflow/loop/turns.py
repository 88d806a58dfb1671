"""The steps of a turn: its request, and whatever came back. Nothing is run from a response that is not whole."""

import hashlib
from collections.abc import Container
from typing import Any

from workflow.core.codes import Failure, NoReplyCause
from workflow.core.text import Json, brief, dumps, label, loads, storable, too_deep
from workflow.log import steps
from workflow.loop.recovery import MAX_REQUEST_FAILURES, backoff_seconds
from workflow.loop.state import State
from workflow.responses import requests
from workflow.responses.replies import (
    TRANSIENT_API_CODES,
    WAYS_ON,
    ModelReply,
    NoReply,
    call_id_of,
    calls_in,
    field_of,
    find_fault,
)

_FIRST_BACKOFF_SECONDS = 0.5


def request_step(
    state: State, fixed: Json, *, definition: str, history_mode: str, tool_choice: object, sdk_version: str
) -> steps.RequestSent:
    """`fixed` is the part of the body that is stored once, under the hash `definition`."""
    turn, attempt = state.turn + 1, state.request_attempt + 1
    fields, first = requests.own_fields(state.history, history_mode, tool_choice if turn == 1 else None)
    operation_id = None
    if requests.may_run_hosted_write(fixed, state.history, approval_forced=_approval_forced(state)):
        digest = hashlib.sha256(dumps(["hosted", state.task_id, turn, attempt]).encode())
        operation_id = f"op_{digest.hexdigest()[:32]}"
    return steps.RequestSent(
        turn=turn,
        attempt=attempt,
        operation_id=operation_id,
        model=label(fixed.get("model")),
        sdk_version=sdk_version,
        definition=definition,
        steps=(first, state.seq),
        history=None if history_mode == "local" else history_mode,
        fields=fields or None,
        background=bool(fixed.get("background")),
    )


def request_body(state: State, fixed: Json) -> Json:
    """The body of the request that is open in `state`: the one that is sent, and the one that an auditor rebuilds."""
    if state.request is None:
        raise RuntimeError(f"Task {state.task_id} has no open request")
    instructions = state.submission.get("instructions")
    return requests.body(fixed, state.request, state.history, instructions, approval_forced=_approval_forced(state))


def _approval_forced(state: State) -> bool:
    return state.side_effects_closed or state.hosted_needs_approval


def steps_for_reply(
    state: State, reply: ModelReply, now: float, offered: Container[str] | None, cost: float | None = None
) -> tuple[steps.ResponseReceived, list[steps.CallMade]]:
    """`offered` has the names of the request's tools, if they are known."""
    wire, asked = reply.to_store(), calls_in(reply.wire)
    fields = _of_request(state, reply.request_id)
    fields |= {"response_id": label(wire.get("id")), "model": label(wire.get("model")), "status": label(wire["status"])}
    fields |= {"input_tokens": reply.tokens("input_tokens"), "output_tokens": reply.tokens("output_tokens")}
    fields["cached_tokens"] = reply.tokens("input_tokens_details", "cached_tokens")
    fields["reasoning_tokens"] = reply.tokens("output_tokens_details", "reasoning_tokens")
    fields |= {"content": dumps(wire), "parsed": wire, "cost": cost}
    fault = find_fault(
        wire,
        may_be_empty=bool(state.open_calls or state.history.outbox),
        is_used=lambda call_id: call_id in state.calls or call_id in state.inherited_call_ids,
    )
    if fault is None:
        response = steps.ResponseReceived(**fields)
        return response, [_call_step(response, item, offered) for item in asked]
    api_code = label(field_of(wire.get("error"), "code"))
    fields |= {"api_code": api_code, "in_doubt": fields["operation_id"] is not None}
    if api_code in TRANSIENT_API_CODES and state.request_failures + 1 < MAX_REQUEST_FAILURES:
        fields["retry_at"] = now + _backoff(state)
    else:
        fields["code"] = fault.code
    return steps.ResponseReceived(**fields, unusable=True, message=_explained(fault.message, api_code)), []


def step_for_no_reply(state: State, miss: NoReply, now: float) -> steps.RequestFailed:
    cause, fields = miss.cause, _of_request(state, miss.request_id)
    uses_server_history = state.request is not None and state.request.history is not None
    if cause is NoReplyCause.DIVERGED and (state.rebuilt_history or not uses_server_history):
        cause = NoReplyCause.REJECTED
    if cause is NoReplyCause.REJECTED:
        fields["code"] = Failure.REQUEST_REJECTED
    elif cause is NoReplyCause.TRANSIENT and state.request_failures + 1 >= MAX_REQUEST_FAILURES:
        fields["code"] = Failure.MODEL_UNAVAILABLE
    elif cause is NoReplyCause.TRANSIENT:
        fields["retry_at"] = now + max(_backoff(state), miss.retry_after or 0.0)
    elif cause is NoReplyCause.DIVERGED:
        # A response can be unreadable for a moment after it was made, so it gets one more try.
        lagging = miss.api_code == "previous_response_not_found" and not state.request_failures
        fields |= {"retry_at": now + _backoff(state)} if lagging else {"rebuild": True}
    elif miss.retry_after:
        fields["retry_at"] = now + miss.retry_after
    return steps.RequestFailed(
        **fields,
        cause=cause,
        message=_explained(miss.message, miss.api_code),
        content=dumps({"partial_output": miss.partial}) if miss.partial else None,
        api_code=label(miss.api_code) or None,
        http_status=miss.http_status,
        in_doubt=fields["operation_id"] is not None and miss.may_have_run,
    )


def _of_request(state: State, request_id: str | None) -> dict[str, Any]:
    return {
        "turn": state.turn + 1,
        "attempt": state.request_attempt,
        "operation_id": state.request.operation_id if state.request else None,
        "response_id": state.response_id,
        "request_id": label(request_id),
    }


def _backoff(state: State) -> float:
    return backoff_seconds(state.request_failures + 1, state.task_id, _FIRST_BACKOFF_SECONDS)


def _explained(message: str, api_code: str | None) -> str:
    return f"{brief(message)} {WAYS_ON.get(api_code or '', '')}".strip()


def _call_step(response: steps.ResponseReceived, item: Json, offered: Container[str] | None) -> steps.CallMade:
    hosted, arguments, parsed = item["type"] != "function_call", item["arguments"], None
    try:
        parsed = loads(arguments)
        whole = not too_deep(parsed, arguments)
    except ValueError:
        whole = False
    return (steps.McpApprovalRequest if hosted else steps.FunctionCall)(
        turn=response.turn,
        call_id=call_id_of(item),
        response_id=response.response_id,
        item_id=label(item.get("id")),
        tool=label(f"{item.get('server_label')}.{item['name']}" if hosted else item["name"]) or "",
        detached=item.get("async") is True,
        # Any other tool that is missing when its call is next is a deploy's doing, and not the model's.
        undeclared=not hosted and offered is not None and item["name"] not in offered,
        # Content is always JSON, so arguments that are not go in as one JSON string.
        content=storable(arguments) if whole else dumps(arguments),
        parsed=parsed if whole else None,
        status=None if whole else "malformed",
    )
