"""Changes to keyed tools that would make old operations look new."""

import pytest

from tests.support.payments import REFUND, Payments
from tests.support.rig import codes, turns
from workflow import DefinitionError


def test_an_accepted_change_is_logged_and_going_back_needs_accepting_too(rig):
    payments = Payments()
    rig.run([payments.tool()], REFUND)
    engine = rig.engine(payments.tool(scope="task"))
    with pytest.raises(DefinitionError, match="key of refund changed"):
        engine.run("clerk", turns(REFUND))
    assert len(engine.accept("clerk", by="finance", reason="Meant")) == 1
    assert engine.accept("clerk") == []
    assert codes(engine.run("clerk", turns(REFUND))) == ["ok"]
    assert rig.query("SELECT action, actor, reason FROM workflow_audit_decisions") == [("accept", "finance", "Meant")]
    with pytest.raises(DefinitionError, match="key of refund changed"):
        rig.run([payments.tool()])


def test_a_rename_that_takes_two_deploys_is_noticed(rig):
    rig.run([Payments().tool()])
    rig.run([])
    with pytest.raises(DefinitionError, match="refund may have been renamed to repay"):
        rig.run([Payments().tool(name="repay")])


def test_changes_that_keep_operations_apart_as_before_need_no_accepting(rig):
    payments = Payments()
    rig.run([payments.tool()], REFUND)
    task = rig.run([payments.idempotent_tool(timeout=5, description="New"), payments.tool(name="credit")], REFUND)
    assert codes(task) == ["replayed"]


def test_a_key_that_changes_along_with_the_agents_name_is_noticed(rig):
    payments = Payments()
    rig.run([payments.tool()], REFUND)
    engine = rig.open(rig.agent(payments.tool(key=("order_id", "cents")), name="manager"))
    with pytest.raises(DefinitionError, match="agent clerk"):
        engine.run("manager", turns(REFUND))
    assert payments.refunds == [("42", 500)]
    engine.accept("manager")
    assert engine.run("manager", turns()).status == "completed"
