"""How a procedure's exception fails its task, and which calls a retry then makes anew. Nothing here does I/O."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import TracebackType
from typing import NamedTuple

from workflow.common.codes import Failure
from workflow.common.errors import EndTask, ToolError
from workflow.common.text import brief, label
from workflow.common.threads import trace_of
from workflow.log import steps
from workflow.loop.state import Call, State

_NOT_ANEW = "(A retry does not call {tool} again, since {later} has acted on that error. Finish it by hand.)"


class Raised(NamedTuple):
    """An error that the function was given."""

    error: ToolError
    calls: Sequence[Call]  # that it stands for
    place: int  # of the latest call that the function had then asked for


def standing_calls(state: State) -> dict[int, Call]:
    """By place, the calls whose outputs the function is given. The others were set aside when the task failed."""
    set_aside = {call_id for failure in state.failures for call_id in failure.set_aside or ()}
    failed_at = state.failures[-1].seq if state.failures else 0

    def has_ended_it(call: Call) -> bool:
        output = call.output
        return isinstance(output, steps.FunctionCallOutput) and output.ends_task and output.seq < failed_at

    calls = state.calls.values()
    return {call.step.place: call for call in calls if call.call_id not in set_aside and not has_ended_it(call)}


def failure_for(error: BaseException, name: str, raised: Sequence[Raised], calls: Mapping[int, Call]) -> steps.Failed:
    """The step for an exception that the function let out.

    If a call's error led to it, a retry makes that call anew, and whatever came after it. But a side effect that came
    after it may have reversed an earlier one, which the function would then take to stand. The error then stays.
    """
    if isinstance(error, ToolError):
        code, message = label(error.code) or "ERROR", error.message
    else:
        said = traceback.format_exception_only(error)[0].strip()
        code, message = Failure.PROCEDURE_FAILED, f"{name} raised {said}"
    anew: dict[str, None] = {}
    note = ""
    for cause in _causes(error, {id(each.error): each for each in raised}):
        later = [call for place, call in calls.items() if place > cause.place]
        if acted := next((call for call in later if call.may_have_acted), None):
            note = _NOT_ANEW.format(tool=cause.calls[0].tool, later=acted.tool)
        else:
            anew |= dict.fromkeys(call.call_id for call in (*cause.calls, *later))
    message, set_aside = f"{message} {note}" if note else message, list(anew) or None
    ends_task = isinstance(error, EndTask)
    return steps.Failed(
        code=code, message=brief(message), trace=_trace_in_app(error), set_aside=set_aside, ends_task=ends_task
    )


def _trace_in_app(error: BaseException) -> str:
    """The traceback, with only the app's own frames."""
    for link in _chain(error):
        frames, kept = [*traceback.walk_tb(link.__traceback__)], None
        for frame, line in reversed(frames):
            if frame.f_globals.get("__package__") != __package__:
                kept = TracebackType(kept, frame, -1, line)
        link.with_traceback(kept)  # a frozen dataclass refuses an assignment
    return trace_of(error)


def _causes(error: BaseException, raised: Mapping[int, Raised]) -> Iterator[Raised]:
    """The latest of the given errors that led to the exception, or to each member of a group. They are by `id`."""
    waiting, seen = [error], set[int]()
    while waiting:
        for link in _chain(waiting.pop()):
            if id(link) in seen:
                break
            seen.add(id(link))
            if cause := raised.get(id(link)):
                yield cause
                break
            if isinstance(link, BaseExceptionGroup):
                waiting += link.exceptions


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The exception, and each that it was raised from or while handling."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__
