"""A decision on one task neither reaches nor shows another that is not the viewer's."""

import pytest

from tests.support.rig import turns
from workflow.testing import call

pytestmark = pytest.mark.slow

HIDING = {
    "may": {"may": lambda user, action, task: not task or task.agent == "boss"},
    "scope": {"scope": lambda user: {"agent": "boss"}},
    "only viewing": {"may": lambda user, action, task: action == "view" or task.agent == "boss"},
}


def parent_of(office, *calls):
    rig = office.rig
    engine = rig.open(rig.agent(rig.agent(*office.tools, name="payer").as_tool(), *office.tools, name="boss"))
    engine.submit("boss", turns(*calls), id="parent")
    engine.work(until_idle=True)


def child_refunding(cents):
    return call("payer", input=turns(call("refund", order_id="A1", cents=cents)))


@pytest.mark.parametrize("access", HIDING.values(), ids=HIDING)
@pytest.mark.parametrize(("action", "cents"), [("undo", 5), ("cancel", 500)])
def test_a_parent_is_not_undone_or_cancelled_by_whoever_may_not_do_that_to_its_child(office, access, action, cents):
    parent_of(office, child_refunding(cents))
    form = office.desk().get("/tasks/parent").forms[0]
    reply = office.desk(**access).post(form, action, confirmed=action)
    assert (
        reply.status == 403 and f"may not {action}" in reply.section("trouble") and "ana" not in str(office.decisions())
    )
    assert office.desk().decide(form, action).status == 200 and (action, "ana") in office.decisions()


def test_a_child_that_has_ended_bars_only_the_undo_of_a_cancellation(office):
    parent_of(office, child_refunding(5), call("refund", order_id="B2", cents=500))
    site = office.desk(**HIDING["may"])
    asked = site.post(site.get("/tasks/parent").forms[-1], "cancel").forms[0]
    assert site.post(asked, "cancel", confirmed="cancel", undo="yes").status == 403 and "ana" not in str(
        office.decisions()
    )
    assert site.post(asked, "cancel", confirmed="cancel").heading == "Cancelled by ana"


def test_a_verdict_on_a_hidden_tasks_operation_is_not_shown_through_a_task_that_was_given_its_result(office):
    operation = office.unknown("hidden").blocked.operation_id
    office.engine.resolve(operation, applied={}, by="bo", reason="SECRET")
    office.run("t", call("refund", order_id="order-hidden", cents=5))
    path = f"/decide?task=t&seq=1&at=any&operation={operation}"
    assert "SECRET" in office.desk().get(path).body
    assert "SECRET" not in office.desk(may=lambda user, action, task: not task or task.id == "t").get(path).body
