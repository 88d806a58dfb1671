"""Every kind of task has working pages, with and without `may`."""

from urllib.parse import quote, urlencode

import pytest

from tests.formats.restoring import restore
from tests.formats.v1 import app as v1
from tests.formats.v2 import app as v2
from tests.support.log import Log
from tests.support.rig import turns
from tests.ui.serving import anything, serving
from workflow import Ledger, procedure, tool
from workflow.testing import call, say

with_and_without_may = pytest.mark.parametrize("may", [None, anything], ids=["open", "may"])


def open_all(site, log):
    """The page of each task, operation and thread, by its address."""
    paths = [f"/tasks/{quote(id, safe='')}" for id in log.column("SELECT id FROM workflow_tasks")]
    paths += [f"/operations/{id}" for id in log.column("SELECT id FROM workflow_operations")]
    threads = log.query("SELECT DISTINCT thread, COALESCE(tenant, '') FROM workflow_tasks WHERE thread IS NOT NULL")
    paths += [f"/thread?{urlencode({'name': name, 'tenant': tenant})}" for name, tenant in threads]
    return {path: site.get(path) for path in paths}


@pytest.mark.slow
@with_and_without_may
@pytest.mark.parametrize("app", [v1, v2], ids=["v1", "v2"])
def test_all_that_an_earlier_format_stored(database, tmp_path, monkeypatch, app, may):
    monkeypatch.chdir(tmp_path)
    restore(app, database)
    (log := Log(database)).output("db", "upgrade")
    with serving(database, may=may) as site:
        pages = open_all(site, log)
    assert len(pages) > 10
    assert [path for path, page in pages.items() if "cannot be read" in page.heading] == []


@with_and_without_may
def test_procedures_direct_calls_and_tasks_that_were_erased_or_pruned(office, may):
    rig, refund = office.rig, office.tools[0]

    @procedure(tools=[refund])
    def settle(call, order: str):
        return call(refund, order_id=order, cents=5)

    rig.open(settle).run("settle", {"order": "p"}, id="procedure")
    with Ledger([refund], rig.url, clock=rig.clock) as ledger:
        ledger.call(refund, {"order_id": "direct", "cents": 5})
    for id in ("erased", "pruned"):
        office.completed(id, thread=id, tenant=id)
    rig.output("erase", "erased", "--by", "ops")
    rig.clock.advance(100)
    list(office.engine.prune(older_than=1, tenant="pruned", by="ops"))
    pages = open_all(office.desk(may=may), rig)
    assert pages["/tasks/procedure"].section("summary").startswith("procedure completed Procedure settle")
    for id in ("erased", "pruned"):
        assert pages[f"/tasks/{id}"].heading == f"{id} completed {id}"
        assert f"This message was {id}." in pages[f"/thread?name={id}&tenant={id}"].section("messages")


@pytest.mark.slow
@with_and_without_may
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE workflow_steps SET version = 99 WHERE task_id = 'bad'",
        "UPDATE workflow_steps SET kind = 'new' WHERE task_id = 'bad' AND kind = 'function_call'",
        "UPDATE workflow_steps SET content = '{\"cut' WHERE task_id = 'bad' AND kind = 'completed'",
        "UPDATE workflow_steps SET content = '[1]' WHERE task_id = 'bad' AND seq = 1",
        "UPDATE workflow_steps SET facts = '{\"requesters\": 1' WHERE task_id = 'bad' AND seq = 1",
        "DELETE FROM workflow_steps WHERE task_id = 'bad' AND kind = 'function_call'",
        "DELETE FROM workflow_steps WHERE task_id = 'bad' AND kind = 'completed'",
        "DELETE FROM workflow_steps WHERE task_id = 'bad'",
    ],
    ids=["newer", "kind", "answer", "input", "facts", "gap", "end", "empty"],
)
def test_a_damaged_task_says_so_and_spoils_no_other_page(office, damage, may):
    rig = office.rig
    office.completed("bad", thread="chat", tenant="acme")
    rig.server.script = lambda turn: say("Still here")
    office.run("good", thread="chat", tenant="acme")
    for change in ("update", "delete"):
        rig.query(f"DROP TRIGGER workflow_steps_no_{change}{'' if 'sqlite:' in rig.url else ' ON workflow_steps'}")
    rig.query(damage)
    site = office.desk(may=may and (lambda user, action, task: not task or task.tenant == "acme"))
    pages = open_all(site, rig)
    assert pages["/tasks/bad"].heading == "bad completed cannot be read"
    assert pages["/tasks/good"].heading == "good completed"
    said = pages["/thread?name=chat&tenant=acme"].section("messages")
    assert "This message cannot be read." in said and "Still here" in said
    assert site.get("/").listed == ["good", "bad"]


def test_who_submitted_a_task_and_which_versions_ran_it(office):
    rig = office.rig
    paying = turns(call("refund", order_id="1", cents=500))
    rig.open(rig.agent(*office.tools, name="a", version="1.0")).run("a", paying, id="t", by="maria")
    rig.output("approve", "t")
    rig.open(rig.agent(*office.tools, name="a", version="1.1")).resume()
    summary = office.desk().get("/tasks/t").section("summary")
    assert "Version 1.0 , then 1.1" in summary and "by maria" in summary


def test_every_line_of_a_timeline_that_is_cut_can_be_read_whole(office):
    rig, long = office.rig, "word " * 100

    @tool(key="order", sensitive=("card",))
    def ship(order: str, card: str) -> None:
        raise ConnectionError(f"{long}{card} raised")

    engine = rig.open(rig.agent(ship, name="a"))
    task = engine.run("a", turns(call("ship", order=f"{long}ordered", card="4111222233334444")), id="t")
    rig.clock.advance(1000)
    engine.resolve(task.blocked.operation_id, failed=True, by="ops", reason=f"{long}resolved")
    site = office.desk()
    page = site.get("/tasks/t")
    wholes = [site.get(link).body for link in page.all('href="([^"]*)">Read the rest')]
    assert len(wholes) == page.body.count("…") - page.body.count("…</button>")
    for end in ("ordered", "*** raised", "resolved"):
        assert any(long + end in whole for whole in wholes)
    assert not any("4111222233334444" in whole or 'File "' in whole for whole in wholes)
