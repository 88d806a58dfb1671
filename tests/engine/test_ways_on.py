"""Calls that could once be neither finished nor left behind."""

import json
from contextlib import suppress

import pytest

from tests.support.rig import codes, turns
from tests.support.waiting import eventually
from workflow import DecisionRefused, EndTask, ToolError, tool
from workflow.testing import Fault, call, mcp_approval, raw_call, say

REFUND = call("refund", order="1")


def is_resolved_as_failed(rig, engine, operation_id):
    """It is refused until the attempt has stopped, and could no longer land."""
    rig.clock.advance(30)
    with suppress(DecisionRefused):
        return engine.resolve(operation_id, failed=True)


def told_in_a_follow_up(rig, engine, id):
    rig.server.script = lambda turn: say(turn.outputs)
    task = engine.run("clerk", "What happened?", follows=id)
    assert (task.status, rig.server.rejections, engine.verify()) == ("completed", [], [])
    assert engine.request_body(task.id, 1) == rig.requests[-1]
    return [(each["error"]["code"], each["error"]["message"] or str(each["data"])) for each in json.loads(task.answer)]


@pytest.mark.parametrize(
    ("effect", "ending", "code", "words"),
    [
        ("read", None, "TOOL_EXECUTION_FAILED", "had no effect"),
        ("write", None, "OUTCOME_UNKNOWN", "may have taken effect"),
        ("write", "succeeded", None, "succeeded and must not be repeated"),
        ("write", "failed", "TOOL_EXECUTION_FAILED", "had no effect"),
    ],
)
def test_a_task_that_was_cancelled_in_a_call_is_followed_up_truthfully(rig, effect, ending, code, words):
    latch, entered = rig.latch(), []

    @tool(effect=effect, scope=None if effect == "read" else "call")
    def refund(order: str) -> str:
        """Refund an order."""
        entered.append(order)
        latch.hold()
        if ending == "failed":
            raise ToolError("DECLINED", "No")
        return "paid"

    @tool(scope="call")
    def notify() -> None:
        """Send a mail."""
        entered.append("mail")

    engine = rig.engine(refund, notify)
    running = rig.run_until(latch, engine, [REFUND, call("notify")])
    engine.cancel("held")
    if ending:
        latch.open()
        operation_id = running.result().calls[0].operation_id
        if ending == "failed":
            eventually(lambda: is_resolved_as_failed(rig, engine, operation_id))
        eventually(lambda: rig.operations()[0][0] == ending)
    first, second = told_in_a_follow_up(rig, engine, "held")
    assert (first[0], words in first[1], entered) == (code, True, ["1"])
    assert second == ("TOOL_EXECUTION_FAILED", "The task ended before this ran.")


@pytest.mark.parametrize("ending", ["cancelled approval", "turn limit", "EndTask"])
def test_calls_that_never_started_are_said_not_to_have_run(sqlite_rig, ending):
    @tool(scope="call", approval=ending == "cancelled approval")
    def refund(order: str) -> None:
        """Refund an order."""
        raise EndTask("FRAUD", "Stop")

    engine = sqlite_rig.open(sqlite_rig.agent(refund, max_turns=1 if ending == "turn limit" else 9))
    if engine.run("clerk", turns([REFUND, call("refund", order="2")]), id="t").blocked:
        engine.cancel("t")
    not_run = ("TOOL_EXECUTION_FAILED", "The task ended before this ran.")
    assert told_in_a_follow_up(sqlite_rig, engine, "t") == [
        ("FRAUD", "Stop") if ending == "EndTask" else not_run,
        not_run,
    ]


def test_a_hosted_call_whose_approval_was_cancelled_is_declined(sqlite_rig):
    engine = sqlite_rig.engine({"type": "mcp", "server_label": "desk", "server_url": "https://mcp.example.com"})
    engine.run("clerk", turns(mcp_approval("desk", "close")), id="t")
    engine.cancel("t")
    assert (told_in_a_follow_up(sqlite_rig, engine, "t"), sqlite_rig.server.mcp_effects) == ([], [])


def test_a_call_whose_tool_is_gone_for_good_can_be_denied(rig):
    @tool(scope="call")
    def refund(order: str) -> None:
        """Refund an order."""
        raise AssertionError

    # The limit leaves one call unchecked, and the task goes on under an app that lacks its tool.
    rig.open(rig.agent(refund, max_turns=2)).run("clerk", turns(call("other"), REFUND), id="t")
    engine = rig.engine()
    engine.retry("t")
    assert engine.wait("t").blocked.reason == "tool_changed"
    with pytest.raises(DecisionRefused):
        engine.approve("t")
    engine.deny("t")
    task = engine.wait("t")
    assert (task.answer, codes(task), engine.verify()) == ("done", ["UNKNOWN_TOOL", "APPROVAL_DENIED"], [])


def test_a_call_that_may_have_taken_effect_cannot_be_denied_when_its_tool_is_gone(sqlite_rig):
    @tool(scope="call")
    def refund(order: str) -> None:
        """Refund an order."""
        raise ConnectionError

    sqlite_rig.run([refund], REFUND, id="t")
    engine = sqlite_rig.engine()
    engine.retry("t")
    blocked = engine.wait("t").blocked
    with pytest.raises(DecisionRefused, match="may have taken effect"):
        engine.deny("t")
    engine.resolve(blocked.operation_id, applied="paid", attempt=blocked.attempt)
    assert (blocked.reason, codes(engine.wait("t"))) == ("tool_changed", ["ok"])


@pytest.mark.parametrize("history", ["local", "chain"])
def test_a_filtered_result_waits_for_a_person_who_can_withhold_it(stored, history):
    def filtered(turn):
        return Fault.http(400, "content_filter", "Filtered.") if "refunded" in str(turn.outputs) else say(turn.outputs)

    task = stored.run([raw_call("refund", '{"order":"1"}', "c1"), filtered], history=history)
    assert task.error.message.endswith("workflow retry t --without c1") and len(stored.server.requests) == 2
    with pytest.raises(DecisionRefused, match="no result of a call c2"):
        stored.engine.retry("t", without=["c2"])
    stored.engine.retry("t", without=["c1"])
    task = stored.engine.wait("t")
    [told] = json.loads(task.answer)
    assert told["ok"] and "withheld" in told["data"]["result_incomplete"]
    assert (stored.refunds, task.calls[0].envelope["data"]) == (["1"], {"refunded": "1"})
    assert (stored.again(follows="t").answer, stored.engine.verify()) == (task.answer, [])
    assert [stored.engine.request_body("t", 2, attempt=n) for n in (1, 2)] == stored.server.requests[1:3]
