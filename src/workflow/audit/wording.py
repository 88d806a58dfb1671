"""Says in a line what a step records."""

from datetime import UTC, datetime

from workflow.core.codes import Resumed
from workflow.core.text import Json, dumps
from workflow.log.steps import Kind, Step
from workflow.responses.replies import parts

# These have steps of their own, or nothing to read.
_UNTOLD_ITEMS = ("function_call", "mcp_approval_request", "reasoning")


def summary(step: Step, before: Step | None) -> str:
    return " ".join(str(word) for word in _words(step, before) if word)


def _words(step: Step, before: Step | None) -> list[object]:
    attempt, call = f"attempt {step.attempt}", step.call_id and f"{step.name} {step.call_id}"
    match step.kind:
        case Kind.SUBMITTED | Kind.COMPLETED:
            return [step.content]
        case Kind.RESUMED if step.status == Resumed.CRASH and before:
            gone = f"worker {before.actor} died or lost its lease;"
            return ["after a crash:", gone, f"{step.actor} took over {step.at - before.at:.1f} s later"]
        case Kind.RESUMED:
            return [f"by {step.actor}"]
        case Kind.ISOLATED:
            return ["runs alone, to tell whether it is what kills its worker"]
        case Kind.CONVERSATION:
            return [step.fact("id")]
        case Kind.REQUEST:
            linked = [f"{name}={value}" for name, value in step.fact("fields", {}).items()]
            return [f"turn {step.turn}", step.attempt != 1 and attempt, step.name, *linked, step.operation_id]
        case Kind.RESPONSE_STARTED:
            return [step.response_id]
        case Kind.RESPONSE:
            tokens = step.input_tokens is not None and f"({step.input_tokens} in, {step.output_tokens} out)"
            items = map(_item, (step.value() or {}).get("output", ()))
            return [step.status, step.response_id, step.request_id, tokens, step.code, step.message, *items]
        case Kind.REQUEST_FAILED:
            http = step.fact("http_status") and f"HTTP {step.fact('http_status')}"
            return [step.status, step.request_id, http, step.fact("api_code"), step.code, step.message]
        case Kind.FUNCTION_CALL | Kind.MCP_APPROVAL_REQUEST:
            return [call, step.fact("detached") and "(detached)", step.status, step.content]
        case Kind.TOOL_PLANNED:
            return [call, step.status, step.operation_id, step.content and f"key {step.content}"]
        case Kind.TOOL_STARTED | Kind.TOOL_FINISHED:
            return [call, attempt, step.status, step.code]
        case Kind.RECONCILED:
            return [call or step.operation_id, attempt, step.status, step.fact("by") and f"by {step.fact('by')}"]
        case Kind.FUNCTION_CALL_OUTPUT:
            return [call, step.content or step.code or step.status]
        case Kind.MISREPORT:
            return [f"the answer misreported {step.call_id}:", step.status, step.content]
        case Kind.DECISION:
            calls = [f"({call_id} was {standing})" for call_id, standing in step.fact("calls", {}).items()]
            return [step.name, step.call_id, f"by {step.actor}", step.message and dumps(step.message), *calls]
        case _:
            until = step.fact("until") and f"Until {datetime.fromtimestamp(step.fact('until'), UTC):%H:%M:%S}."
            return [call, step.status, step.code, step.message, until]


def _item(item: Json) -> str | None:
    kind = item.get("type")
    if kind == "message":
        return " ".join(dumps(part.get("text") or part.get("refusal")) for part in parts(item))
    if kind in _UNTOLD_ITEMS:
        return None
    told = [item.get(name) for name in ("name", "queries", "status")]
    return f"[{' '.join(str(each) for each in (kind, *told) if each)}]"
