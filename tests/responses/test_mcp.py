"""An MCP server writes inside the request, so the request itself is the side effect."""

import httpx2
import pytest

from workflow import DecisionRefused
from workflow.testing import Fault, Reply, call, mcp_call, say

DESK = {"type": "mcp", "server_label": "helpdesk", "server_url": "https://mcp.example.com"}
UNASKED = DESK | {"require_approval": "never"}
CLOSE = mcp_call("helpdesk", "close_ticket", {"id": 7})
ASKING = [CLOSE, say("done")]
HISTORIES = ["local", "chain", "conversation"]


def approve(rig, *faults):
    rig.engine.approve("t", by="operator")
    rig.server.inject(*faults)
    return rig.engine.wait("t")


def resolve(rig, task, **verdict):
    assert task.blocked.reason == "outcome_unknown"
    rig.clock.advance(700)
    rig.engine.resolve(task.blocked.operation_id, by="operator", **verdict)
    return rig.engine.wait("t")


def effects(rig):
    return len(rig.server.mcp_effects)


def operations(rig):
    return rig.column("SELECT status FROM workflow_audit_operations ORDER BY started_at")


def test_a_call_runs_only_after_its_approval(stored):
    task = stored.run(ASKING, tools=[DESK])
    assert (task.blocked.reason, task.blocked.tool) == ("approval", "helpdesk.close_ticket")
    assert (task.blocked.arguments, effects(stored)) == ({"id": 7}, 0)
    assert (approve(stored).answer, effects(stored), operations(stored)) == ("done", 1, ["succeeded"])


def test_each_request_of_a_turn_is_decided_by_itself(rig):
    rig.run(
        [[CLOSE, mcp_call("helpdesk", "delete_all"), call("refund", order="1")], say("done")], tools=[DESK, *rig.tools]
    )
    assert approve(rig).blocked.tool == "helpdesk.delete_all"
    rig.engine.deny("t", by="operator")
    assert (rig.engine.wait("t").answer, rig.refunds) == ("done", ["1"])
    assert [effect["name"] for effect in rig.server.mcp_effects] == ["close_ticket"]


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("verdict", [{"applied": {"closed": 7}}, {"failed": True}], ids=["applied", "failed"])
def test_a_lost_request_that_carried_an_approval_is_never_sent_with_it_again(rig, history, verdict):
    rig.run(ASKING, tools=[DESK], history=history)
    task = approve(rig, Fault.lost_reply())
    assert (rig.retry().blocked, len(rig.server.requests)) == (task.blocked, 2)
    assert (resolve(rig, task, **verdict).answer, effects(rig), rig.server.rejections) == ("done", 1, [])
    note = rig.server.requests[-1]["input"][-1]["content"]
    assert ('{"closed":7}' if "applied" in verdict else "failed") in note


@pytest.mark.parametrize("history", HISTORIES)
def test_not_applied_sends_the_approval_again_but_only_once_the_request_can_no_longer_act(rig, history):
    rig.run(ASKING, tools=[DESK], history=history)
    task = approve(rig, Fault.drop())
    with pytest.raises(DecisionRefused, match="may still reach"):
        rig.engine.resolve(task.blocked.operation_id, not_applied=True, by="operator")
    assert (resolve(rig, task, not_applied=True).answer, effects(rig)) == ("done", 1)
    assert operations(rig) == ["failed", "succeeded"]


LOSSES = {
    "lost reply": (Fault.lost_reply(), "plain"),
    "lost background id": (Fault.lost_reply(), "background"),
    "cut stream": (Fault.cut_stream(), "stream"),
}


@pytest.mark.parametrize(("fault", "delivery"), LOSSES.values(), ids=LOSSES)
def test_after_a_lost_request_that_needed_no_approval_the_next_write_needs_one(rig, fault, delivery):
    task = rig.run([[CLOSE, say("done")]], fault, tools=[UNASKED], delivery=delivery)
    assert operations(rig) == ["unknown"]
    assert (resolve(rig, task, applied="closed").blocked.reason, effects(rig)) == ("approval", 1)


@pytest.mark.parametrize("ending", [{"status": "incomplete"}, {"error": "server_error"}], ids=["incomplete", "failed"])
def test_a_retry_after_an_unusable_response_does_not_repeat_its_write(rig, ending):
    rig.run([CLOSE, Reply(say("half"), **ending)], tools=[DESK])
    task = approve(rig)
    rig.server.script = ASKING
    task = resolve(rig, task, applied="closed")
    task = rig.retry() if task.status == "failed" else task
    assert (task.answer, effects(rig)) == ("done", 1)


def test_only_refusals_that_come_before_any_work_are_known_to_have_done_nothing(rig):
    rig.start([say("done")], tools=[UNASKED])
    cases = [
        (Fault.http(429, "rate_limit_exceeded", "Over the limit on requests per min", retry_after=0.01), "completed"),
        (Fault.http(400, "unknown_parameter"), "failed"),
        (Fault.http(429, "rate_limit_exceeded", "Over the limit on tokens per min", retry_after=0.01), "blocked"),
        (Fault.http(400, "context_length_exceeded"), "blocked"),
        (Fault.http(500), "blocked"),
        (Fault.html(), "blocked"),
    ]
    for fault, status in cases:
        rig.server.inject(fault)
        assert rig.again().status == status, fault


def test_a_connection_that_was_refused_did_nothing(rig, closed_port):
    task = rig.run(ASKING, tools=[UNASKED], client=rig.client(base_url=f"http://127.0.0.1:{closed_port}/v1"))
    assert (task.error.code, operations(rig)) == ("MODEL_UNAVAILABLE", ["failed"] * 5)


def test_a_connect_timeout_is_unknown_since_a_transport_may_raise_it_after_sending(rig):
    class Mislabelling(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            await (await super().handle_async_request(request)).aread()
            raise httpx2.ConnectTimeout("Server disconnected")

    client = rig.server.client(http_client=httpx2.AsyncClient(transport=Mislabelling()))
    assert (rig.run(ASKING, tools=[UNASKED], client=client).status, effects(rig)) == ("blocked", 1)


def test_a_conversation_that_could_not_be_made_leaves_nothing_unknown(rig):
    rig.server.inject(Fault.http(500), on="create_conversation")
    task = rig.run([[CLOSE, say("done")]], tools=[UNASKED], history="conversation")
    assert (task.answer, effects(rig), operations(rig)) == ("done", 1, ["succeeded"])
    assert rig.attempts() == ["transient", "completed"]


@pytest.mark.parametrize("tool", [DESK, UNASKED | {"allowed_tools": {"read_only": True}}], ids=["asks", "reads"])
def test_a_lost_request_that_could_not_write_is_simply_sent_again(rig, tool):
    assert (rig.run([say("done")], Fault.lost_reply(), tools=[tool]).answer, operations(rig)) == ("done", [])


def test_a_background_write_is_settled_by_its_fetched_response(rig):
    rig.server.inject(Fault.drop(), on="retrieve")
    task = rig.run([[CLOSE, say("done")]], tools=[UNASKED], delivery="background")
    assert (task.answer, effects(rig), operations(rig)) == ("done", 1, ["succeeded"])


def test_no_hosted_write_starts_during_repair(rig):
    script = [say("bad"), CLOSE, say("good")]
    task = rig.run(script, tools=[UNASKED], validator=lambda answer, task: answer == "good")
    assert (task.answer, effects(rig)) == ("good", 0)


def test_an_approval_that_was_acted_on_is_no_risk_in_a_follow_up(rig):
    rig.run(ASKING, tools=[DESK])
    approve(rig)
    rig.server.inject(Fault.lost_reply())
    assert (rig.again("Thanks", follows="t").answer, effects(rig), operations(rig)) == ("done", 1, ["succeeded"])


def test_a_follow_up_withdraws_an_approval_whose_request_was_lost(rig):
    rig.run(ASKING, tools=[DESK])
    approve(rig, Fault.lost_reply())
    rig.engine.cancel("t", by="operator")
    assert (rig.again("Well?", follows="t").answer, effects(rig), operations(rig)) == ("done", 1, ["unknown"])


def test_follow_up_of_a_task_with_an_unknown_write_needs_approval_to_write(rig):
    rig.run([[CLOSE, say("done")]], Fault.lost_reply(), tools=[UNASKED])
    rig.engine.cancel("t", by="operator")
    assert (rig.again("Well?", follows="t").status, effects(rig)) == ("blocked", 1)


TOKEN, PIN, QUERY = 'token-"quoted"-0123456789abcdef', "654321", "in-the-query"


@pytest.mark.parametrize("delivery", ["plain", "stream", "background"])
def test_credentials_are_sent_but_reach_no_row(rig, delivery):
    secured = DESK | {"authorization": TOKEN, "headers": {"X-Pin": f"pin{PIN}"}}
    secured["server_url"] += f"/sse?key={QUERY}"
    quoting = f"Refused {TOKEN}, pin{PIN} at {secured['server_url']}"
    failing = mcp_call("helpdesk", "close_ticket", error={"type": "http_error", "code": 401, "message": quoting})
    cut = [Fault.cut_stream(reply=say(TOKEN))] if delivery == "stream" else []
    rig.run(
        [failing, say(f"It refused {TOKEN}")], Fault.http(500, None, quoting), *cut, tools=[secured], delivery=delivery
    )
    assert approve(rig).answer == "It refused ***"
    assert rig.server.requests[-1]["tools"] == [secured]
    everything = rig.everything_stored()
    assert [secret for secret in ("0123456789abcdef", f"pin{PIN}", QUERY) if secret in everything] == []


def test_an_ordinary_header_value_changes_no_call_and_no_answer(rig):
    tool = DESK | {"headers": {"X-Product": "helpdesk", "X-Account": PIN}}
    closing = mcp_call("helpdesk", "close_ticket", {"account": int(PIN)}) | {"took": int(PIN)}
    task = rig.run([closing, say("The helpdesk closed it")], tools=[tool])
    assert (task.blocked.tool, task.blocked.arguments) == ("helpdesk.close_ticket", {"account": int(PIN)})
    assert approve(rig).answer == "The helpdesk closed it"
    assert rig.sent("mcp_approval_request") == rig.server.generations[0]["output"]
