import json
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

from tests.support.sql import query
from workflow import InvalidAnswer, ToolReport, tool
from workflow.testing import call, raw_call, say


class Quote(BaseModel):
    price: Decimal
    until: date


class Order(BaseModel):
    order: str
    status: str


class Resolution(BaseModel):
    reports: list[ToolReport[Order]]


QUOTE = {"price": "19.90", "until": "2027-01-31"}
LOOKUPS = [raw_call("lookup", '{"order":"1"}', "good"), raw_call("lookup", '{"order":"missing"}', "bad")]
GOOD = {"call_id": "good", "status": "ok", "data": {"order": "1", "status": "ready"}, "error": None}
ERROR = {"code": "ORDER_NOT_FOUND", "message": "No such order", "retryable": False}
BAD = {"call_id": "bad", "status": "error", "data": None, "error": ERROR}


def verdicts(chat):
    return chat.column("SELECT error_type FROM workflow_audit_validations ORDER BY turn")


def test_each_stage_rejects_in_turn_and_every_rejected_answer_is_kept(stored):
    def check(answer, task):
        if answer.price > 20:
            raise InvalidAnswer("Too dear")

    answers = [say("not json"), say({"price": "1"}), say(QUOTE | {"price": "21"}), say(QUOTE)]
    task = stored.run(answers, answer=Quote, validator=check, max_repairs=3)
    assert task.answer == stored.engine.get("t").answer == Quote(price=Decimal("19.90"), until=date(2027, 1, 31))
    assert task.to_json()["answer"] == QUOTE
    assert verdicts(stored) == ["invalid_json", "schema", "validator", None]
    kept = stored.column("SELECT payload FROM workflow_audit_steps WHERE status = 'rejected' ORDER BY seq")
    assert [json.loads(each)["content"]["answer"] for each in kept] == [a["content"][0]["text"] for a in answers[:3]]
    repairs = [body["input"][-1]["content"] for body in stored.server.requests[1:]]
    assert "until" in repairs[1] and "Too dear" in repairs[2]


@pytest.mark.parametrize("repairs", [0, 2])
def test_repair_is_bounded(chat, repairs):
    task = chat.run([say("never json")], answer=Quote, max_repairs=repairs)
    assert (task.error.code, task.answer, len(chat.server.requests)) == ("INVALID_ANSWER", None, repairs + 1)


def test_repair_may_read_but_starts_no_side_effect_even_after_a_retry(chat):
    more = [call("refund", order="1"), call("lookup", order="1")]
    chat.run([say("bad"), more, say("bad"), more, say(QUOTE)], answer=Quote, max_repairs=1)
    task = chat.retry()
    assert (task.status, chat.refunds, chat.lookups) == ("completed", [], ["1", "1"])
    assert [failure.code for failure in task.tool_errors] == ["SIDE_EFFECTS_CLOSED"] * 2


LIES = {
    "changed code": ([BAD | {"error": ERROR | {"code": "OTHER"}}], "report_mismatch"),
    "flipped retryable": ([BAD | {"error": ERROR | {"retryable": True}}], "report_mismatch"),
    "data on a failure": ([BAD | {"data": GOOD["data"]}], "report_mismatch"),
    "failure as success": ([GOOD | {"call_id": "bad"}], "report_mismatch"),
    "invented call": ([BAD, GOOD | {"call_id": "ghost"}], "report_unknown_call"),
    "error left out": ([GOOD], "report_missing"),
}


@pytest.mark.parametrize(("reports", "error_type"), LIES.values(), ids=LIES)
def test_a_report_that_differs_from_the_log_is_repaired_before_the_validator_sees_it(chat, reports, error_type):
    seen = []
    script = [LOOKUPS, say({"reports": reports}), say({"reports": [GOOD, BAD]})]
    task = chat.run(script, answer=Resolution, validator=lambda answer, task: seen.append(answer))
    assert seen == [task.answer] == [Resolution(reports=[GOOD, BAD])]
    assert verdicts(chat) == [error_type, None]
    assert chat.column("SELECT finding FROM workflow_audit_misreports") == [error_type]


def test_the_delivered_reports_hold_the_stored_data_and_message(chat):
    retold = [GOOD | {"data": {"order": "1", "status": "lost"}}, BAD | {"error": ERROR | {"message": "All is well"}}]
    task = chat.run([LOOKUPS, say({"reports": retold})], answer=Resolution)
    assert task.to_json()["answer"] == {"reports": [GOOD, BAD]}
    assert [json.loads(item["output"])["call_id"] for item in chat.sent("function_call_output")] == ["good", "bad"]
    [(call_id, answer)] = query(chat.url, "SELECT call_id, answer FROM workflow_audit_misreports")
    assert call_id == "bad" and "All is well" in answer


def test_many_retold_errors_do_not_each_store_the_answer(chat):
    def retell(turn):
        return say({"reports": [BAD | {"call_id": id, "error": ERROR | {"message": "Gone"}} for id in turn.output_ids]})

    chat.run([[call("lookup", order="missing")] * 30, retell], answer=Resolution)
    assert query(chat.url, "SELECT COUNT(*), COUNT(answer) FROM workflow_audit_misreports") == [(30, 10)]


def test_tool_errors_come_from_the_log_whatever_the_model_says(chat):
    task = chat.run([LOOKUPS, say("Everything worked")])
    assert [(each.call_id, each.tool, each.code) for each in task.tool_errors] == [("bad", "lookup", ERROR["code"])]


def test_an_async_validator_sees_the_calls_and_can_refuse_with_false(chat):
    async def check(answer, task):
        return answer == f"{task.calls[0].arguments['order']} is {task.calls[0].envelope['data']['status']}"

    assert chat.run([LOOKUPS, say("1 is lost"), say("1 is ready")], validator=check).answer == "1 is ready"


def test_a_bug_in_the_validator_is_not_sent_to_the_model_and_a_retry_checks_the_same_answer(chat):
    table = {}
    task = chat.run([say("done")], validator=lambda answer, task: table["private detail"])
    assert task.error.code == "INVALID_ANSWER" and "KeyError" in task.error.message
    assert "private detail" not in task.error.message
    table["private detail"] = True
    assert (chat.retry().answer, len(chat.server.requests)) == ("done", 1)


def test_a_replayed_operation_can_be_reported_during_repair(chat):
    @tool(key="order")
    def ship(order: str) -> dict:
        """Ship an order."""
        chat.refunds.append(order)
        return GOOD["data"]

    def report(turn):
        return say({"reports": [GOOD | {"call_id": turn.output_ids[-1]}]})

    task = chat.run(
        [call("ship", order="1"), say("bad"), call("ship", order="1"), report], tools=[ship], answer=Resolution
    )
    assert (task.status, task.calls[1].envelope["replayed"], chat.refunds) == ("completed", True, ["1"])
