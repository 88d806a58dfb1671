"""`recover --from-log`, where tasks have children and notices."""

import pytest

from tests.support.backups import refunding
from tests.support.log import Log
from tests.support.rig import turns
from workflow import EndTask, Engine, Operator, Task, tool
from workflow.testing import call


# With the rig's clock, tasks are read in the order of their ids, and a child's starts with "child".
@pytest.mark.parametrize("id", ["a-parent", "the-parent"])
def test_a_parent_and_its_child_are_cancelled_again(copying, payments, id):
    rig, copy = copying
    clerk = rig.agent(rig.agent(payments.tool(approval=True), name="helper").as_tool())
    with Engine([clerk], rig.url, clock=rig.clock) as engine:
        engine.run(clerk, turns(call("helper", input=refunding("1"))), id=id)
    restored = copy()
    with Engine([clerk], rig.url, clock=rig.clock) as engine:
        engine.cancel(id)
    with Engine([clerk], restored, clock=rig.clock) as engine:
        assert engine.recover(from_log=rig.url, nothing_lost=True).cancellations == 2
        assert [task.status for task in engine.each()] == ["cancelled"] * 2
        assert (payments.refunds, engine.verify()) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["carefully", "nothing_lost"])
def test_no_notice_and_no_effect_of_a_child_is_repeated(copying, payments, mode):
    (rig, copy), told = copying, []

    @tool
    def tell(task: Task) -> None:
        told.append(task.id)

    @tool(effect="read")
    def give_up() -> None:
        raise EndTask("NO_ROOM", "The hotel is full.")

    helper = rig.agent(payments.tool(scope="call", key=None), give_up, name="helper")
    clerk = rig.agent(helper.as_tool(), on_finished=tell)
    with Engine([clerk], rig.url, clock=rig.clock) as engine:
        engine.submit(clerk, turns(), id="plain")
        work = turns(call("refund", order_id="1", cents=500), call("give_up"))
        engine.submit(clerk, turns(call("helper", input=work)), id="parent")
    restored = copy()
    with Engine([clerk], rig.url, clock=rig.clock) as engine:
        engine.work(until_idle=True)
    assert (sorted(told), len(payments.refunds)) == (["parent", "plain"], 1)
    with Engine([clerk], restored, clock=rig.clock) as engine:
        engine.recover(from_log=rig.url, **{mode: True})
        engine.work(until_idle=True)
        assert ({task.status for task in engine.each()}, engine.verify()) == ({"completed", "failed"}, [])
    assert (sorted(told), len(payments.refunds)) == (["parent", "plain"], 1)


@pytest.mark.parametrize("is_approved", [False, True])
def test_a_family_that_was_cancelled_on_the_rewound_log_is_cancelled_again(copying, payments, is_approved):
    (rig, copy), told = copying, []

    @tool
    def tell(task: Task) -> None:
        told.append((task.id, task.status))

    helper = rig.agent(payments.tool(approval=True), name="helper")
    clerk = rig.agent(helper.as_tool(), on_finished=tell)
    work = turns(call("refund", order_id="1", cents=500), call("refund", order_id="2", cents=500))
    with Engine([clerk], rig.url, clock=rig.clock) as engine:
        engine.run(clerk, turns(call("helper", input=work)), id="first", thread="chat")
        engine.submit(clerk, turns(), id="second", thread="chat")
    restored = copy()
    with Engine([clerk], rig.url, clock=rig.clock) as engine:
        (engine.approve if is_approved else engine.deny)(next(engine.each(status="blocked")).id)
        engine.work(until_idle=True)
    with Operator(restored) as operator:
        operator.cancel("first", by="ada", reason="fraud")
        assert operator.recover(from_log=rig.url, nothing_lost=True).findings == []
    with Engine([clerk], restored) as engine:
        engine.work(until_idle=True)
        assert [engine.get(id).status for id in ("first", "second")] == ["cancelled", "completed"]
        assert (len(payments.refunds), engine.verify()) == (int(is_approved), [])
    assert sorted(told) == [("first", "cancelled"), ("second", "completed")]
    signed = Log(restored).query("SELECT actor, reason FROM workflow_audit_decisions WHERE action = 'cancel'")
    assert signed == [("ada", "fraud")] * 2
