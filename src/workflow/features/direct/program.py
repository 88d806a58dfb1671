"""A direct call: a task whose input is one function call, and whose answer is that call's result."""

from workflow.common.clock import Moment
from workflow.common.text import Json
from workflow.log import steps
from workflow.loop.actions import Observed, Write
from workflow.loop.outcomes import completed_with, failed_for
from workflow.loop.state import State


def input_of(tool: str, arguments: str) -> list[Json]:
    """In the API's form, so that it is masked as a model's call is."""
    return [{"type": "function_call", "name": tool, "arguments": arguments}]


def output_of(state: State) -> steps.FunctionCallOutput | None:
    """The call's output, if it has had one since the task's last retry."""
    return outputs[-1] if (outputs := state.outputs_since_retry) else None


def direct_program(state: State, now: Moment, observed: Observed) -> Write | None:
    if state.open_calls:
        return None
    if (output := output_of(state)) is None:
        [asked] = state.submission["input"]
        call_id = f"call_{len(state.calls) + 1}"
        return Write([steps.FunctionCall(call_id=call_id, tool=asked["name"], turn=0, content=asked["arguments"])])
    return failed_for([output]) if output.code else completed_with((output.value() or {}).get("data"))
