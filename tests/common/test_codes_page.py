import re
from enum import StrEnum
from pathlib import Path

from workflow.common import codes, errors

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "codes.md"
ENUMS = {
    "Task statuses": codes.Status,
    "Sent to the model": codes.CallError,
    "Failed tasks": codes.Failure,
    "Blocked tasks": codes.BlockReason,
    "Waiting tasks": codes.WaitReason,
    "Tool attempts": codes.AttemptOutcome,
    "Verdicts on an unknown outcome": codes.Verdict,
    "Requests with no response": codes.NoReplyCause,
    "Decisions on a task": codes.Decision,
    "Roles of tasks": codes.Role,
    "Resumed tasks": codes.ResumeCause,
}


def tables():
    """The first two cells of each row, by heading."""
    sections = (section.split("\n", 1) for section in PAGE.read_text(encoding="utf-8").split("\n## ")[1:])
    return {heading: re.findall(r"^\| `(\w+)` \| (.*?) \|", text, re.MULTILINE) for heading, text in sections}


def defined_in(module, base):
    return [each for each in vars(module).values() if isinstance(each, type) and issubclass(each, base)]


def test_the_page_lists_exactly_the_codes_that_exist():
    assert set(ENUMS.values()) == set(defined_in(codes, StrEnum)) - {StrEnum}
    assert {heading: [code for code, _ in rows] for heading, rows in tables().items()} == {
        **{heading: list(enum) for heading, enum in ENUMS.items()},
        "Stopped runs": [
            codes.Failure.MODEL_UNAVAILABLE,
            codes.Failure.TOKEN_LIMIT,
            codes.Failure.COST_LIMIT,
            codes.BATCH_PAUSED,
            codes.TOOL_PAUSED,
        ],
        "Exceptions": [error.code for error in defined_in(errors, errors.WorkflowError)],
    }


def test_the_page_says_which_codes_are_retryable_and_which_class_has_which_code():
    assert tables()["Sent to the model"] == [(code, str(code.retryable).lower()) for code in codes.CallError]
    classes = defined_in(errors, errors.WorkflowError)
    assert tables()["Exceptions"] == [(error.code, f"`{error.__name__}`") for error in classes]
