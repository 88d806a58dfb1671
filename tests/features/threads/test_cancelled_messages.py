import pytest

from tests.support.rig import Rig
from workflow import tool
from workflow.testing import call, say


@tool(key="order_id", approval=True)
def refund(order_id: str) -> str:
    raise AssertionError("Nobody approved it.")


def script(turn):
    return call("refund", order_id="1") if turn.items[-1].get("content") == "Refund." else say("Noon.")


@pytest.fixture
def rig(log_url):
    with Rig(log_url, script) as rig:
        yield rig


def said(rig):
    """The messages in the latest request."""
    return [
        (item["role"], item["content"]) for item in rig.requests[-1]["input"] if isinstance(item.get("content"), str)
    ]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_messages_that_are_cancelled_before_an_answer_never_reach_the_model(rig, order):
    engine = rig.engine()
    engine.run("clerk", "Hello.", thread="u")
    ids = [engine.submit("clerk", f"Refund order {number}.", thread="u").id for number in range(3)]
    for place in order:
        engine.cancel(ids[place])
    engine.run("clerk", "What time is it?", thread="u")
    assert said(rig) == [("user", "Hello."), ("user", "What time is it?")]
    assert engine.verify() == []


@pytest.mark.parametrize(("first", "then"), [({"thread": "u"}, {"thread": "u"}), ({}, {"follows": "t"})])
def test_the_model_is_told_that_a_message_which_it_had_begun_on_was_cancelled(rig, first, then):
    engine = rig.engine(refund)
    assert engine.run("clerk", "Refund.", id="t", **first).status == "blocked"
    engine.cancel("t")
    later = engine.run("clerk", "What time is it?", **then)
    assert [role for role, _ in said(rig)] == ["user", "developer", "user"]
    assert "was cancelled" in said(rig)[1][1]
    assert engine.request_body(later.id, 1)["input"] == rig.requests[-1]["input"]
