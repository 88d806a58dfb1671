"""What holds up several tenants' tasks tells none of them about the others."""

import pytest

from tests.support.rig import turns
from tests.support.waiting import eventually
from workflow.testing import Fault, Reply, call, say

pytestmark = pytest.mark.slow


def read_by(office, tenant, id):
    """All that this tenant's staff are shown of the task. With None, those of every tenant."""
    site = office.desk(scope=lambda user: {"tenant": tenant} if tenant else {})
    page = site.get(f"/tasks/{id}")
    paths = ["/", "/tasks.csv", f"/thread?name=chat&tenant={tenant}"]
    paths += [f"/step?task={id}&{key}={seq}" for seq in page.all('id="step-(.*?)"') for key in ("seq", "line")]
    return page.body + "".join(site.ask(path).body for path in paths)


def test_a_paused_client_does_not_show_what_the_provider_said_to_another_tenant(office):
    rig, engine = office.rig, office.engine
    rig.server.script = lambda turn: Fault.http(401, message=f"Not allowed: {turn.input}")
    rig.clock.skip_waits = False
    work = rig.meanwhile(engine.work)
    for id, text in ("globex", "SECRET merger"), ("acme", "Help"):
        engine.submit("clerk", text, id=id, tenant=id, thread="chat")
        eventually(lambda id=id: engine.get(id).waiting and engine.get(id).waiting.reason == "client_paused")
    engine.stop()
    work.result()
    for _ in "while it is paused", "once it could be tried again":
        assert "SECRET" in office.desk().get("/tasks/acme").section("summary")
        shown = read_by(office, "acme", "acme")
        assert "SECRET" not in shown and "The client of agent clerk" in shown
        rig.clock.advance(86400)


def test_a_row_that_a_budget_stopped_does_not_show_what_the_whole_batch_spent(office):
    rig = office.rig
    rig.server.script = [Reply(call("refund", order_id="1", cents=5), usage={"input_tokens": 900_000}), say("done")]
    rows = [{"id": id, "tenant": id, "input": turns()} for id in ("acme", "globex")]
    office.engine.batch("clerk", rows, name="b", max_cost=0.77, concurrency=1)
    assert "$0.77" in read_by(office, None, "acme")
    shown = read_by(office, "acme", "acme")
    assert "$0.77" not in shown and "budget allows no more" in shown
