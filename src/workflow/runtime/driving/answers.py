"""Checks an answer: its type, then its reports against the log, then the user's validator."""

from dataclasses import dataclass
from typing import Any

from workflow.common.codes import Failure
from workflow.common.text import Json, brief, dumps, label
from workflow.common.usercode import call_hook, trace_of
from workflow.definition.answer import Checked, Rejected
from workflow.log import steps
from workflow.loop import wording
from workflow.loop.task import Task
from workflow.runtime.driving.held_task import HeldTask

# A validator may itself ask a model.
_VALIDATOR_SECONDS = 600.0
# Past this, a misreport holds no copy of the answer, or storage would grow with the square of the reports.
_MISREPORTS_WITH_THE_ANSWER = 10


@dataclass(frozen=True, slots=True)
class _Answered:
    call_id: str
    tool: str
    arguments: Any
    operation_id: str | None
    envelope: Json


async def validate(held: HeldTask, text: str) -> None:
    agent, task = held.prepared.agent, Task.of(held.state)
    try:
        if agent.format:
            calls = task.calls if agent.format.has_reports else []
            answered = [
                _Answered(call.unique_id, call.tool, call.arguments, call.operation_id, call.envelope)
                for call in calls
                if call.envelope
            ]
            checked = agent.format.check(text, answered)
        else:
            checked = Checked(text, dumps(text), [])
    except Rejected as rejected:
        _reject(held, text, rejected)
        return
    if agent.validator:
        async with held.user_code():
            try:
                if await call_hook(_VALIDATOR_SECONDS, agent.validator, checked.value, task) is False:
                    raise ValueError("The validator refused it.")
            except ValueError as error:
                _reject(held, text, Rejected("validator", str(error)))
                return
            except Exception as error:
                # A bug in the validator is nothing that the model could repair. A retry checks this answer again.
                message = f"The validator raised {type(error).__name__}. See why: workflow show {task.id}"
                held.stage(steps.Failed(code=Failure.INVALID_ANSWER, message=message, trace=trace_of(error)))
                return
    held.stage(
        steps.Validation(turn=held.state.turn, status="ok"),
        *(
            _misreport(held, call_id, "corrected", text if place < _MISREPORTS_WITH_THE_ANSWER else None)
            for place, call_id in enumerate(checked.rewritten)
        ),
        steps.Completed(content=f'{{"answer":{checked.json}}}'),
    )


def _reject(held: HeldTask, text: str, rejected: Rejected) -> None:
    problem = brief(rejected.message)
    held.stage(
        steps.Validation(
            turn=held.state.turn,
            status="rejected",
            error_type=rejected.error_type,
            message=problem,
            content=dumps({"answer": text, "problem": problem, "repair": wording.REPAIR.format(problem=problem)}),
        )
    )
    if rejected.call_id and rejected.error_type.startswith("report_"):
        held.stage(_misreport(held, rejected.call_id, rejected.error_type, text))


def _misreport(held: HeldTask, call_id: str, how: str, text: str | None) -> steps.Misreport:
    """Lets an auditor lay the model's version beside the stored envelope with a plain join."""
    content = None if text is None else dumps({"answer": text})
    return steps.Misreport(turn=held.state.turn, call_id=label(call_id), finding=how, content=content)
