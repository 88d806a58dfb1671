"""Checks an answer: its type, then its reports against the log, then the user's validator."""

from dataclasses import dataclass
from typing import Any

from workflow.common.codes import Failure
from workflow.common.text import Json, brief, dumps, label
from workflow.common.usercode import call_hook, trace_of
from workflow.definition.agent import Agent
from workflow.definition.answer import Checked, Rejected
from workflow.log import steps
from workflow.loop import wording
from workflow.loop.actions import Write
from workflow.loop.state import State
from workflow.loop.task import Task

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


async def validate(agent: Agent, state: State, text: str) -> Write:
    """The steps that complete the task, or that reject its answer."""
    task = Task.of(state)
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
        return _rejection(state, text, rejected)
    if agent.validator:
        try:
            if await call_hook(_VALIDATOR_SECONDS, agent.validator, checked.value, task) is False:
                raise ValueError("The validator refused it.")
        except ValueError as error:
            return _rejection(state, text, Rejected("validator", str(error)))
        except Exception as error:
            # A bug in the validator is nothing that the model could repair. A retry checks this answer again.
            message = f"The validator raised {type(error).__name__}. See why: workflow show {task.id}"
            return Write([steps.Failed(code=Failure.INVALID_ANSWER, message=message, trace=trace_of(error))])
    misreports = [
        _misreport(state, call_id, "corrected", text if place < _MISREPORTS_WITH_THE_ANSWER else None)
        for place, call_id in enumerate(checked.rewritten)
    ]
    completed = steps.Completed(content=f'{{"answer":{checked.json}}}')
    return Write([steps.Validation(turn=state.turn, status="ok"), *misreports, completed])


def _rejection(state: State, text: str, rejected: Rejected) -> Write:
    problem = brief(rejected.message)
    content = dumps({"answer": text, "problem": problem, "repair": wording.REPAIR.format(problem=problem)})
    step = steps.Validation(
        turn=state.turn, status="rejected", error_type=rejected.error_type, message=problem, content=content
    )
    if rejected.call_id and rejected.error_type.startswith("report_"):
        return Write([step, _misreport(state, rejected.call_id, rejected.error_type, text)])
    return Write([step])


def _misreport(state: State, call_id: str, how: str, text: str | None) -> steps.Misreport:
    """The step that lets an auditor lay the model's version beside the stored envelope, with a plain join."""
    content = None if text is None else dumps({"answer": text})
    return steps.Misreport(turn=state.turn, call_id=label(call_id), finding=how, content=content)
