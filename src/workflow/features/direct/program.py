"""A direct call: a task whose input is one function call, and whose answer is that call's result."""

from workflow.common.codes import Failure
from workflow.common.text import Json, brief, dumps
from workflow.log import steps
from workflow.loop.actions import Write
from workflow.loop.state import State


def input_of(tool: str, arguments: str) -> list[Json]:
    """In the API's form, so that it is masked as a model's call is."""
    return [{"type": "function_call", "name": tool, "arguments": arguments}]


def output_of(state: State) -> steps.FunctionCallOutput | None:
    """Of the call since the task's last retry."""
    output = state.own_calls[-1].output if state.own_calls else None
    return output if isinstance(output, steps.FunctionCallOutput) else None


def next_for_direct_call(state: State) -> Write:
    """For a task that has no open call."""
    if (output := output_of(state)) is None:
        [asked] = state.submission["input"]
        call_id = f"call_{len(state.calls) + 1}"
        return Write([steps.FunctionCall(call_id=call_id, tool=asked["name"], turn=0, content=asked["arguments"])])
    if output.code:
        message = brief(f"{output.tool} failed with {output.code}: {output.message}")
        return Write([steps.Failed(code=Failure.TOOL_FAILED, message=message)])
    return Write([steps.Completed(content=dumps({"answer": (output.value() or {}).get("data")}))])
