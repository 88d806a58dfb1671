"""An agent's `deadline` that passes while a task waits for a person."""

import pytest

from tests.support.bookings import DAY
from tests.support.payments import Payments
from tests.support.rig import codes, turns
from workflow.testing import call

REFUND = turns(call("refund", order_id="42", cents=500))


def next_action(engine):
    return str([*engine.forecast()])


@pytest.mark.parametrize("timeout", [None, pytest.param(9 * DAY, marks=pytest.mark.slow)])
def test_a_wait_for_approval_ends_at_the_deadline_and_a_retry_asks_again(rig, timeout):
    payments = Payments()
    engine = rig.open(rig.agent(payments.tool(approval=True, approval_timeout=timeout), deadline=DAY))
    engine.run("clerk", REFUND, id="t")
    rig.clock.advance(DAY - 10)
    engine.work(until_idle=True)
    assert engine.get("t").status == "blocked"
    assert "stay blocked" in next_action(engine)
    rig.clock.advance(11)
    assert "stay blocked" not in next_action(engine)
    engine.work(until_idle=True)
    assert (engine.get("t").status, payments.refunds) == ("failed", [])
    assert engine.get("t").error.code == "DEADLINE_EXCEEDED"
    engine.retry("t")
    assert engine.wait("t").blocked.reason == "approval"
    engine.approve("t")
    assert (codes(engine.wait("t")), len(payments.refunds), engine.verify()) == (["ok"], 1, [])


@pytest.mark.slow
def test_a_wait_at_a_lookalike_ends_at_the_deadline(sqlite_rig):
    engine = sqlite_rig.open(sqlite_rig.agent(Payments().tool(), deadline=DAY))
    engine.run("clerk", REFUND)
    assert engine.run("clerk", REFUND.replace("42", "042")).blocked.reason == "lookalike"
    sqlite_rig.clock.advance(DAY + 1)
    assert [task.error and task.error.code for task in engine.resume()] == ["DEADLINE_EXCEEDED"]
