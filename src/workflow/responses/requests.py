"""Builds each request from the log, so that the body sent and the body an auditor rebuilds are one thing."""

import hashlib

from workflow.core.text import Json, dumps, label
from workflow.log.steps import Kind, Step
from workflow.loop.state import State


def request_step(state: State, fixed: Json, *, definition: str, history_mode: str, tool_choice: object) -> Step:
    """`fixed` is the part of the body that is stored once, under the hash `definition`."""
    history = state.history
    fields: Json = {}
    server_has_history = False
    if history_mode == "chain" and history.previous_response_id:
        fields["previous_response_id"], server_has_history = history.previous_response_id, True
    elif history_mode == "conversation":
        fields["conversation"], server_has_history = history.conversation, not history.conversation_is_empty
    if state.turn == 0 and tool_choice is not None:
        fields["tool_choice"] = tool_choice
    if history.truncate:
        fields["truncation"] = "auto"
    first = history.answered_seq + 1 if server_has_history else 1
    facts: Json = {"definition": definition, "steps": [first, state.seq]}
    if history_mode != "local":
        facts["history"] = history_mode
    if fields:
        facts["fields"] = fields
    if fixed.get("background"):
        facts["background"] = True
    step = Step(Kind.REQUEST, turn=state.turn + 1, attempt=state.request_attempt + 1, facts=facts)
    step.name = label(fixed.get("model"))
    if _may_run_hosted_write(state, fixed):
        digest = hashlib.sha256(dumps(["hosted", state.task_id, step.turn, step.attempt]).encode())
        step.operation_id = f"op_{digest.hexdigest()[:32]}"
    return step


def request_body(state: State, fixed: Json) -> Json:
    """The body of the request that is open in `state`."""
    if state.request is None:
        raise RuntimeError(f"Task {state.task_id} has no open request")
    first, _ = state.request.fact("steps")
    body = {**fixed, **state.request.fact("fields", {}), "input": state.history.after(first - 1)}
    if "instructions" in state.submission:
        body["instructions"] = state.submission["instructions"]
    if _approval_forced(state) and "tools" in body:
        body["tools"] = [
            {**tool, "require_approval": "always"} if _writes_unasked(tool) else tool for tool in body["tools"]
        ]
    return body


def _approval_forced(state: State) -> bool:
    return state.side_effects_closed or state.hosted_needs_approval


def _writes_unasked(tool: Json) -> bool:
    """Whether the server may call something that writes on this MCP server without an approval."""
    if tool.get("type") != "mcp":
        return False
    approval, allowed = tool.get("require_approval"), tool.get("allowed_tools")
    if approval in (None, "always") or (isinstance(allowed, dict) and allowed.get("read_only") is True):
        return False
    never = approval.get("never") if isinstance(approval, dict) else None
    return not (isinstance(never, dict) and never.get("read_only") is True and not never.get("tool_names"))


def _may_run_hosted_write(state: State, fixed: Json) -> bool:
    servers = [tool for tool in fixed.get("tools", ()) if tool.get("type") == "mcp"]
    if not servers:
        return False
    return bool(state.history.pending_approvals()) or (
        not _approval_forced(state) and any(map(_writes_unasked, servers))
    )
