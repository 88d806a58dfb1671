"""What a resume would do, said beforehand."""

import pytest

from tests.support.payments import REFUND, Payments, pay_and_drop, pay_before
from tests.support.rig import data, turns
from workflow import tool
from workflow.testing import call


def coming(engine):
    return [each.next for each in engine.forecast()]


@pytest.mark.parametrize(
    ("declared", "expected", "status"),
    [
        ({}, "block (outcome_unknown): refund was cut off", "blocked"),
        ({"reconciler": True}, "ask the reconciler whether refund took effect", "completed"),
        ({"effect": "idempotent", "idempotency_window": 86_400}, "run refund again under the same", "completed"),
    ],
    ids=["write", "reconciler", "idempotent"],
)
def test_the_forecast_for_a_lost_worker_changes_nothing_and_comes_true(rig, declared, expected, status):
    def everything():
        return [rig.query(f"SELECT * FROM workflow_{table}") for table in ("tasks", "steps", "operations", "workers")]

    latch = rig.latch()
    refund = Payments(pay_before(latch)).tool(**declared)
    engine = rig.engine(refund)
    rig.run_until(latch, engine, REFUND)
    assert coming(engine) == ["nothing: a live worker holds it"]
    successor, before = rig.successor(refund), everything()
    [forecast] = successor.forecast()
    assert forecast.stopped_at.endswith("tool_started refund") and forecast.next.startswith(expected)
    assert everything() == before
    assert successor.resume()[0].status == status


def test_the_forecast_follows_a_task_through_an_operators_decisions(rig):
    engine = rig.engine(Payments(pay_and_drop).tool(approval=True))
    engine.submit("clerk", turns(REFUND), id="t")
    assert coming(engine) == ["send the request for turn 1"]
    hold = engine.wait("t").blocked
    assert coming(engine) == [f"stay blocked (approval) until: {hold.command}"]
    engine.approve("t")
    assert coming(engine) == ["run refund"]
    assert coming(rig.engine())[0].startswith("block (tool_changed)")
    engine.resolve(engine.wait("t").blocked.operation_id, applied=1)
    assert coming(engine) == ["send the request for turn 2"]


def test_the_forecast_says_when_the_next_call_needs_a_person_or_a_missing_tool(rig):
    @tool(scope="call", approval=True)
    def close_account() -> None:
        pass

    engine = rig.engine(Payments(pay_and_drop).tool(), close_account)
    engine.resolve(engine.run("clerk", turns([REFUND, call("close_account")])).blocked.operation_id, applied=1)
    assert "approval" in coming(engine)[0]
    assert coming(rig.engine(Payments().tool()))[0].startswith("block (tool_changed)")


def test_a_masked_engine_judges_a_call_by_its_real_arguments(rig):
    payments = Payments(pay_and_drop)
    rig.run([payments.tool(sensitive="cents")], REFUND)
    engine = rig.engine(payments.tool(sensitive="cents", reconciler=True), masked=True)
    assert coming(engine) == ["ask the reconciler whether refund took effect"]
    assert data(engine.resume()[0])[0].keys() == {"found"}


def test_the_forecast_names_the_operation_that_a_task_waits_for(rig):
    engine = rig.engine(Payments(pay_and_drop).tool())
    owner, waiter = (engine.run("clerk", turns(REFUND), id=id) for id in ("owner", "waiter"))
    assert f"{owner.blocked.operation_id} of task owner is unknown" in next(engine.forecast([waiter.id])).next
