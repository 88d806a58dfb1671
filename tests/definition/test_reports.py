"""Which failures an answer may leave out, because a later call made them good."""

import json

import pytest
from pydantic import BaseModel

from tests.support.payments import Payments, decline
from tests.support.rig import turns
from workflow import ToolError, ToolReport, tool
from workflow.testing import raw_call, say


class Listed(BaseModel):
    summary: str
    reports: list[ToolReport]


class Single(BaseModel):
    summary: str
    report: ToolReport


def finding(rig, answer, name, first, second):
    """What is wrong with an answer that reports only the second of two calls, of which the first failed."""

    @tool(effect="read")
    def lookup(order_id: str, cents: int) -> None:
        if failures:
            raise failures.pop()

    valid = isinstance(first[1], int)
    payments, failures = Payments(*[decline] * valid), [ToolError("NOT_FOUND", "No such order")] * valid
    calls = [
        raw_call(name, json.dumps({"order_id": order_id, "cents": cents}), call_id)
        for call_id, (order_id, cents) in {"failed": first, "worked": second}.items()
    ]
    report = {"call_id": "worked", "status": "ok", "data": None, "error": None}
    said = {"summary": "Both are done"} | ({"reports": [report]} if answer is Listed else {"report": report})
    engine = rig.open(rig.agent(payments.tool(), lookup, answer=answer, max_repairs=0))
    task = engine.run("clerk", turns(*calls, say(said)))
    assert [failure.call_id for failure in task.tool_errors] == ["failed"]
    return rig.column("SELECT error_type FROM workflow_audit_validations")[0]


@pytest.mark.parametrize(("answer", "name"), [(Listed, "refund"), (Single, "refund"), (Listed, "lookup")])
def test_a_success_for_another_order_does_not_make_a_failure_good(rig, answer, name):
    assert finding(rig, answer, name, ("7", 500), ("8", 500)) == "report_missing"


@pytest.mark.parametrize(
    ("answer", "name", "first", "second"),
    [
        (Listed, "refund", ("7", 500), ("7", 400)),
        (Listed, "lookup", ("7", 500), ("7", 500)),
        (Single, "lookup", ("7", 500), ("8", 500)),
        (Listed, "refund", ("7", "five"), ("7", 500)),
        (Listed, "lookup", ("7", "five"), ("7", 500)),
    ],
    ids=["same operation", "same read", "one report of a read", "corrected write", "corrected read"],
)
def test_a_failure_that_was_made_good_may_be_left_out(rig, answer, name, first, second):
    assert finding(rig, answer, name, first, second) is None
