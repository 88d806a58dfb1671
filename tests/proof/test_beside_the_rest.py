"""Long waits, undos and children in batches, seals and the page."""

import json

import pytest

from tests.support.bookings import DAY, SIGN, SIGNED, Seats, Signatures, reserve, started
from tests.support.rig import turns
from tests.ui.serving import serving
from workflow import Task, tool
from workflow.testing import call

pytestmark = pytest.mark.slow


@tool
def post(task: Task) -> None:
    pass


def test_a_batch_leaves_its_long_waits_and_a_rerun_finishes_them(sqlite_rig, tmp_path):
    service, rig, rows = Signatures(), sqlite_rig, tmp_path / "rows.jsonl"
    inputs = [turns(SIGN), turns(call("helper", input=turns(call("sign", order_id="43")))), turns()]
    rows.write_text("\n".join(json.dumps({"id": f"r{at}", "input": each}) for at, each in enumerate(inputs)))
    sign = service.tool()
    engine = rig.open(rig.agent(sign, rig.agent(sign, name="helper").as_tool(), on_finished=post))
    engine.batch("clerk", rows, output=tmp_path / "out.jsonl")
    assert engine.counts() == {"waiting": 3, "completed": 2}
    for operation in service.sent:
        engine.deliver(operation, result=SIGNED)
    engine.batch("clerk", rows, output=tmp_path / "out.jsonl")
    written = [json.loads(line)["status"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert (written, engine.counts(), len(service.sent)) == (["completed"] * 3, {"completed": 7}, 2)


def test_a_rehearsal_says_that_an_undone_operation_would_run_again(sqlite_rig, tmp_path):
    seats, rows = Seats(), tmp_path / "rows.jsonl"
    engine = sqlite_rig.engine(seats.reserve, seats.release)
    engine.run("clerk", turns(reserve("a"), reserve("b"), call("release", trip="a")))
    rows.write_text(json.dumps({"input": turns(reserve("a"), reserve("b"))}))
    assert [each.would for each in engine.batch("clerk", rows, rehearse=True).rehearsal.calls] == ["run", "replay"]


def test_a_seal_holds_through_a_delivery_a_timeout_and_an_undo(sqlite_rig, tmp_path):
    rig = sqlite_rig
    engine = rig.engine(Seats().reserve, Signatures().tool())
    operation = engine.run("clerk", turns(reserve(), SIGN), id="t").waiting.operation_id
    engine.run("clerk", turns(reserve("b"), call("sign", order_id="43")), id="cancelled")
    engine.seal(tmp_path / "seal")
    engine.deliver(operation, result=SIGNED)
    engine.cancel("cancelled", undo=True)
    rig.clock.advance(4 * DAY)
    engine.resume()
    engine.wait(engine.undo("t").id)
    assert engine.verify(seal=tmp_path / "seal") == []


def test_the_page_follows_the_tree(sqlite_rig):
    rig = sqlite_rig
    helper = rig.agent(Seats().reserve, Signatures().tool(approval=True), name="helper")
    engine = rig.open(rig.agent(helper.as_tool(), on_blocked=post, on_finished=post))
    engine.run("clerk", turns(call("helper", input=turns(reserve(), SIGN))), id="t")
    (child,) = started(engine, "child")
    engine.approve(child.id, arguments={"order_id": "43"})
    operation = engine.wait(child.id).waiting.operation_id
    engine.cancel("t", undo=True)
    engine.resume()
    with serving(rig.url) as site:
        pages = {task.id: site.get(f"/tasks/{task.id}") for task in engine.list()}
        assert len(pages) == 6 and child.id in pages["t"].section("outcome")
        assert "Child of t" in pages[child.id].section("summary")
        assert "waits for a webhook" in site.get(f"/operations/{operation}").section("summary")
