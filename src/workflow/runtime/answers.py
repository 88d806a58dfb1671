"""Checks an answer: its type, then its reports against the log, then the user's validator."""

from dataclasses import dataclass

from workflow.core.codes import Failure
from workflow.core.replies import brief
from workflow.core.steps import Json, Kind, Step
from workflow.core.task import Task
from workflow.core.text import dumps, label
from workflow.definition.answer import Checked, Rejected
from workflow.runtime.shift import Shift
from workflow.runtime.usercode import call_hook, trace_of

# A validator may itself ask a model.
_VALIDATOR_SECONDS = 600.0
# Past this, a misreport holds no copy of the answer, or storage would grow with the square of the reports.
_MISREPORTS_WITH_THE_ANSWER = 10


@dataclass(frozen=True, slots=True)
class _Answered:
    call_id: str
    tool: str
    envelope: Json


async def validate(shift: Shift, text: str) -> None:
    agent, task = shift.ready.agent, Task.of(shift.state)
    try:
        if agent.format:
            calls = task.calls if agent.format.has_reports else []
            answered = [_Answered(call.call_id, call.tool, call.envelope) for call in calls if call.envelope]
            checked = agent.format.check(text, answered)
        else:
            checked = Checked(text, dumps(text), [])
    except Rejected as rejected:
        _reject(shift, text, rejected)
        return
    if agent.validator:
        async with shift.user_code():
            try:
                if await call_hook(_VALIDATOR_SECONDS, agent.validator, checked.value, task) is False:
                    raise ValueError("The validator refused it.")
            except ValueError as error:
                _reject(shift, text, Rejected("validator", str(error)))
                return
            except Exception as error:
                # A bug in the validator is nothing that the model could repair. A retry checks this answer again.
                message = f"The validator raised {type(error).__name__}. See why: workflow show {task.id}"
                shift.stage(Step(Kind.FAILED, code=Failure.INVALID_ANSWER, message=message, trace=trace_of(error)))
                return
    shift.stage(
        Step(Kind.VALIDATION, turn=shift.state.turn, status="ok"),
        *(
            _misreport(shift, call_id, "corrected", text if place < _MISREPORTS_WITH_THE_ANSWER else None)
            for place, call_id in enumerate(checked.rewritten)
        ),
        Step(Kind.COMPLETED, content=f'{{"answer":{checked.json}}}'),
    )


def _reject(shift: Shift, text: str, rejected: Rejected) -> None:
    step = Step(Kind.VALIDATION, turn=shift.state.turn, status="rejected", code=rejected.error_type)
    step.message = brief(rejected.message)
    step.content = dumps({"answer": text, "problem": step.message})
    shift.stage(step)
    if rejected.call_id and rejected.error_type.startswith("report_"):
        shift.stage(_misreport(shift, rejected.call_id, rejected.error_type, text))


def _misreport(shift: Shift, call_id: str, how: str, text: str | None) -> Step:
    """Lets an auditor lay the model's version beside the stored envelope with a plain join."""
    content = None if text is None else dumps({"answer": text})
    return Step(Kind.MISREPORT, turn=shift.state.turn, call_id=label(call_id), status=how, content=content)
