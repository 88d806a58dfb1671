"""`Agent.as_tool`."""

import json
from threading import Barrier

import pytest
from pydantic import BaseModel

from tests.support.bookings import SIGN, SIGNED, Seats, Signatures, give_up, reserve, started
from tests.support.rig import PATIENCE, codes, data, turns
from workflow import Agent, DecisionRefused, DefinitionError, ToolError, tool
from workflow.testing import call, say

CARD = "4111111111111111"
PRICES = {"input": 1000.0, "output": 1000.0}


class Finding(BaseModel):
    price: int


@tool(effect="read")
def look() -> str:
    raise ToolError("CLOSED", "The shop is closed.")


def ask(*replies, of="helper"):
    return call(of, input=turns(*replies))


def family(rig, *tools, parent=None, **options):
    helper = rig.agent(*tools, name="helper", **options)
    return rig.open(rig.agent(helper.as_tool(), give_up, **parent or {}))


def test_a_parent_gets_its_childs_typed_answer_tool_errors_and_cost(rig):
    engine = family(rig, look, answer=Finding, prices=PRICES, parent={"prices": PRICES})
    task = engine.run("clerk", turns(ask(call("look"), say('{"price": 5}'))), tenant="acme", context={"user": "u"})
    (child,) = started(engine, "child")
    error = {"tool": "look", "code": "CLOSED", "message": "The shop is closed.", "retryable": False}
    assert data(task) == [{"answer": {"price": 5}, "tool_errors": [error]}]
    assert [(each.tool, each.code) for each in task.tool_errors] == [("helper.look", "CLOSED")]
    assert (child.answer, child.caller, child.tenant, child.context) == (
        Finding(price=5),
        task.id,
        "acme",
        {"user": "u"},
    )
    assert task.usage.total_tokens == rig.value(
        "SELECT sum(input_tokens + output_tokens) FROM workflow_audit_responses"
    )
    total = rig.value("SELECT total_cost FROM workflow_audit_tasks WHERE role IS NULL")
    assert task.cost == pytest.approx(total) == pytest.approx(rig.value("SELECT sum(cost) FROM workflow_audit_tasks"))
    assert f"  {child.id} helper: completed" in rig.output("show", task.id)
    assert f"child of {task.id}" in rig.output("show", child.id)
    assert engine.verify() == []


def test_children_run_side_by_side_and_what_follows_them_waits(sqlite_rig):
    together, seats = Barrier(3, timeout=PATIENCE), Seats(lambda *_: seats.log.append(len(started(engine, "child"))))
    meet = tool(lambda: together.wait(), name="meet", effect="read")
    engine = sqlite_rig.engine(sqlite_rig.agent(meet, name="helper").as_tool(), seats.reserve)
    task = engine.run("clerk", turns([*[ask(call("meet")) for _ in range(3)], reserve(), ask()]))
    assert (codes(task), task.tool_errors, seats.log) == (["ok"] * 5, [], ["reserve a", 3])


def test_a_blocked_child_leaves_its_parent_waiting(rig):
    engine = family(rig, Signatures().tool("signed", approval=True))
    task = engine.run("clerk", turns(ask(SIGN)), id="t")
    (child,) = started(engine, "child")
    assert (task.waiting.reason, child.blocked.reason, engine.verify()) == ("child", "approval", [])
    assert next(engine.forecast(["t"])).next == f"wait for its child {child.id}"
    with pytest.raises(DecisionRefused, match=child.id):
        engine.deliver(task.waiting.operation_id, result=1)
    engine.approve(child.id)
    assert (codes(engine.wait("t")), engine.verify()) == (["ok"], [])


def test_a_cancelled_parents_children_never_pay(rig):
    service = Signatures()
    worker = rig.agent(service.tool(SIGNED, approval=True), name="worker")
    engine = family(rig, worker.as_tool())
    engine.run("clerk", turns([ask(ask(SIGN, of="worker")), ask()]), id="t")
    engine.cancel("t")
    assert sorted(task.status for task in started(engine, "child")) == ["cancelled", "cancelled", "completed"]
    assert (engine.resume(), service.sent, engine.verify()) == ([], [], [])


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
def test_the_parent_is_told_of_a_child_that_does_not_complete(sqlite_rig, how):
    engine = family(sqlite_rig, give_up, Signatures().tool())
    engine.run("clerk", turns(ask(call("give_up") if how == "fails" else SIGN)), id="t")
    (child,) = started(engine, "child")
    if how == "fails":
        with pytest.raises(DecisionRefused, match="has been told"):
            engine.retry(child.id)
    else:
        engine.cancel(child.id)
    task = engine.wait("t")
    assert (task.status, codes(task), engine.verify()) == ("completed", ["CHILD_FAILED"], [])
    assert ("NO_HOTEL" if how == "fails" else "was cancelled") in task.tool_errors[-1].message


@pytest.mark.slow
def test_children_divide_their_parents_budgets(sqlite_rig):
    engine = family(sqlite_rig, look, parent={"token_budget": 5000, "deadline": 100})
    task = engine.run("clerk", turns([ask(*[call("look")] * 15) for _ in range(2)]))
    children = started(engine, "child")
    assert [each.error.code for each in (task, *children)] == ["TOKEN_LIMIT"] * 3
    assert all(each.state.limits.token_budget < 2500 and each.state.limits.deadline <= 100 for each in children)


def test_an_undo_goes_through_the_children_newest_first(sqlite_rig):
    seats = Seats()
    engine = sqlite_rig.engine(sqlite_rig.agent(seats.reserve, name="helper").as_tool(), seats.reserve, give_up)
    engine.run("clerk", turns(ask(reserve("a")), reserve("b"), ask(reserve("c"), reserve("d")), call("give_up")))
    assert (seats.log[4:], engine.verify()) == ([f"release {trip}" for trip in "dcba"], [])


@pytest.mark.slow
def test_a_sensitive_value_stays_hidden_across_the_tree_and_is_erased_with_it(sqlite_rig):
    rig, find = sqlite_rig, tool(lambda: {"card": CARD}, name="find", effect="read", sensitive="card")

    def model(turn):
        if turn.outputs:
            return say(f"It is {CARD}.") if turn.number > 1 or turn.input == "Find it." else SIGN
        return call("find") if turn.input == "Find it." else call("helper", input="Find it.")

    with type(rig)(rig.url, model) as rig:
        engine = rig.engine(rig.agent(find, name="helper").as_tool(), Signatures().tool())
        engine.deliver(engine.run("clerk", "Ask.", id="t").waiting.operation_id, result=SIGNED)
        assert engine.wait("t").answer == f"It is {CARD}."
        assert CARD not in rig.output("export") + rig.output("export", "operations") + rig.output("show", "t")
        assert len(engine.erase("t")) == 2
        assert (CARD in rig.everything_stored(), engine.verify()) == (False, [])


@pytest.mark.slow
def test_depth_and_fan_out_have_limits(sqlite_rig, monkeypatch):
    monkeypatch.setattr("workflow.features.children.rules.MAX_CHILDREN", 2)
    task = family(sqlite_rig).run("clerk", turns([ask(), call("helper", input=" "), ask(), ask()]))
    assert codes(task) == ["ok", "INVALID_ARGUMENTS", "ok", "TOO_MANY_CHILDREN"]
    agent = Agent("level0")
    for level in range(1, 6):
        agent = Agent(f"level{level}", tools=[agent.as_tool()])
    with pytest.raises(DefinitionError, match="over 5 deep"):
        Agent("top", tools=[agent.as_tool()])


@pytest.mark.slow
def test_a_rehearsal_starts_no_child(sqlite_rig, tmp_path):
    seats, rows = Seats(), tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"input": turns(ask(reserve()))}))
    family(sqlite_rig, seats.reserve).batch("clerk", rows, rehearse=True)
    assert seats.log == [] and len(sqlite_rig.requests) == 2


def test_resuming_a_child_by_id_carries_its_caller_on(rig):
    paid = []

    @tool(key="order", approval=True)
    def pay(order: str) -> None:
        paid.append(order)

    engine = family(rig, pay)
    parent = engine.run("clerk", turns(ask(call("pay", order="42"))))
    (child,) = started(engine, "child")
    engine.approve(child.id, by="test")
    assert {task.id: task.status for task in engine.resume([child.id])} == {
        parent.id: "completed",
        child.id: "completed",
    }
    assert (paid, engine.verify()) == (["42"], [])
