import json
from decimal import Decimal
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from workflow.definition.answer import AnswerFormat, Rejected
from workflow.definition.schema import ToolReport

BLANK = {"code": None, "message": None, "retryable": False}
GONE = {"code": "GONE", "message": "No such order", "retryable": False}


class Order(BaseModel):
    state: str
    total: Decimal = Decimal(0)


class Resolution(BaseModel):
    reports: list[ToolReport[Order]]


def call(call_id, tool="lookup", data=None, error=None):
    envelope = {"ok": not error, "data": data, "error": error or BLANK}
    return SimpleNamespace(call_id=call_id, tool=tool, arguments={}, operation_id=None, envelope=envelope)


def ok(call_id, **changes):
    return {"call_id": call_id, "status": "ok", "data": None, "error": None} | changes


def failed(call_id, **changes):
    return ok(call_id, status="error", error=GONE) | changes


def check(answer_type, answer, calls=()):
    form = AnswerFormat(answer_type)
    checked = form.check(answer if isinstance(answer, str) else json.dumps(answer), calls)
    assert form.load(checked.json.encode()) == checked.value
    return checked


CALLS = [call("a", data={"state": "paid", "total": "1.10"}), call("b", error=GONE)]


def test_the_stored_envelope_replaces_the_models_retelling():
    reports = [ok("a", data={"state": "free"}, error=BLANK), failed("b", error=GONE | {"message": "All fine"})]
    checked = check(Resolution, {"reports": reports}, CALLS)
    assert checked.value.reports[0].data == Order(state="paid", total=Decimal("1.10"))
    assert checked.value.reports[0].error is None
    assert checked.value.reports[1].error.message == "No such order"
    assert checked.rewritten == ["b"]


@pytest.mark.parametrize(
    ("answer", "error_type", "call_id"),
    [
        ("```json", "invalid_json", None),
        ({}, "schema", None),
        ({"reports": [ok("z")]}, "report_unknown_call", "z"),
        ({"reports": [ok("b")]}, "report_mismatch", "b"),
        ({"reports": [failed("a")]}, "report_mismatch", "a"),
        ({"reports": [ok("a", error=GONE)]}, "report_mismatch", "a"),
        ({"reports": [failed("b", error=None)]}, "report_mismatch", "b"),
        ({"reports": [failed("b", error=GONE | {"code": "LATE"})]}, "report_mismatch", "b"),
        ({"reports": [failed("b", error=GONE | {"retryable": True})]}, "report_mismatch", "b"),
        ({"reports": [failed("b", data={"state": "paid"})]}, "report_mismatch", "b"),
        ({"reports": [ok("a")]}, "report_missing", "b"),
    ],
)
def test_an_untrue_answer_is_rejected(answer, error_type, call_id):
    with pytest.raises(Rejected) as caught:
        check(Resolution, answer, CALLS)
    assert (caught.value.error_type, caught.value.call_id) == (error_type, call_id)


def test_a_failure_made_good_by_the_same_read_need_not_be_reported():
    assert check(Resolution, {"reports": []}, CALLS[::-1]).value.reports == []
    with pytest.raises(Rejected, match="leaves out"):
        check(Resolution, {"reports": []}, [call("b", error=GONE), call("c", tool="other")])


def test_room_for_one_report_must_name_one_failure_and_a_list_all():
    calls = [*CALLS, call("c", error=GONE)]
    assert check(ToolReport, failed("c"), calls).value.error.code == "GONE"
    with pytest.raises(Rejected, match="Report one"):
        check(ToolReport, ok("a"), calls)
    with pytest.raises(Rejected, match="Report each"):
        check(Resolution, {"reports": [failed("c")]}, calls)


def test_an_untyped_report_keeps_null_data():
    assert check(ToolReport, ok("a"), CALLS[:1]).value.data is None


def test_stored_data_of_another_type_is_rejected_not_retold():
    with pytest.raises(Rejected, match="really returned") as caught:
        check(ToolReport[Order], ok("a", data={"state": "paid"}), [call("a", data={"refund": 1})])
    assert caught.value.call_id == "a"


def test_odd_characters_in_an_envelope_do_not_cost_the_answer():
    odd = "字\x00\ud800"
    calls = [call("a", data={"state": odd}), call("b", error=GONE | {"message": odd})]
    checked = check(Resolution, {"reports": [ok("a"), failed("b", error=GONE | {"message": odd})]}, calls)
    assert checked.value.reports[0].data.state == checked.value.reports[1].error.message == "字\x00\\ud800"
    assert checked.rewritten == []


def test_aliases_frozen_models_and_subclasses_survive_storage():
    class Outcome(ToolReport[Order]):
        model_config = ConfigDict(frozen=True, alias_generator=to_camel)
        remark: str = Field(validation_alias="in", serialization_alias="out")

    checked = check(Outcome, {"callId": "a", "status": "ok", "in": "done"}, CALLS[:1])
    assert (checked.value.remark, checked.value.data.state) == ("done", "paid")


def test_a_type_without_reports_is_not_asked_for_failures():
    assert not AnswerFormat(Order).has_reports
    assert check(Order, {"state": "好"}, CALLS).json == '{"state":"好","total":"0"}'
