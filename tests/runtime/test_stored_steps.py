"""The log holds whatever was sent, and a step that this release cannot read stops only its own task."""

import json

import pytest

from tests.support.payments import REFUND, Payments
from tests.support.rig import codes, turns
from workflow import InvalidAnswer
from workflow.testing import call, say

_ADD_STEP = """
    INSERT INTO workflow_steps (task_id, seq, kind, at, actor, version)
    SELECT task_id, seq + 1, :kind, at, actor, version + :newer FROM workflow_steps WHERE task_id = 'odd'
"""


@pytest.mark.parametrize("runner", ["resume", "work"])
@pytest.mark.parametrize(("kind", "newer"), [("teleported", 0), ("resumed", 50)], ids=["unknown kind", "later version"])
def test_a_task_with_an_unreadable_step_blocks_and_the_rest_go_on(rig, kind, newer, runner):
    payments = Payments()
    engine = rig.engine(payments.tool())
    engine.submit("clerk", turns(call("refund", order_id="13", cents=1)), id="odd")
    engine.submit("clerk", turns(REFUND), id="plain")
    rig.query(_ADD_STEP, kind=kind, newer=newer)
    rig.query("UPDATE workflow_tasks SET last_seq = last_seq + 1 WHERE id = 'odd'")
    engine.resume(concurrency=1) if runner == "resume" else engine.work(concurrency=1, until_idle=True)
    assert (payments.refunds, codes(engine.get("plain"))) == ([("42", 500)], ["ok"])
    assert engine.get("odd").blocked.reason == "unreadable"
    assert [task.id for task in engine.list(code="unreadable")] == ["odd"]


def with_a_reason(answer, task):
    if answer != "done":
        raise InvalidAnswer("Too dear")


@pytest.mark.parametrize("validator", [with_a_reason, lambda answer, task: answer == "done"], ids=["reason", "none"])
def test_the_wording_of_a_repair_prompt_is_in_the_log(rig, validator):
    engine = rig.open(rig.agent(validator=validator))
    assert engine.run("clerk", turns(say("A million")), id="t").status == "completed"
    sent = rig.requests[-1]["input"][-1]
    stored = "\n".join(rig.column("SELECT payload FROM workflow_audit_steps WHERE payload IS NOT NULL"))
    assert [line for line in sent["content"].splitlines() if json.dumps(line)[1:-1] not in stored] == []
    assert engine.request_body("t", 2)["input"][-1] == sent
