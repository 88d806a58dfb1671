"""Whatever a model sends or a tool returns is stored or cleanly refused, and nothing runs twice."""

import dataclasses
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from workflow import ToolError, tool
from workflow.testing import Fault, Reply, call, raw_call, refuse, say

ODD = "a\x00b\ud800c\udfff 繁體 \\u0000 '; -- %s :x \x1b[2J\U0001f600"


class Note(BaseModel):
    text: str
    tags: dict[str, float] = {}


@dataclasses.dataclass
class Line:
    text: str
    price: Decimal


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def results_of(chat, values):
    """What the model is given when a side effect returns each value."""
    runs = []

    @tool(scope="call")
    def give(index: int) -> object:
        """Return a value."""
        runs.append(index)
        return values[index]

    task = chat.run([[call("give", index=index) for index in range(len(values))], say("done")], tools=[give])
    envelopes = [json.loads(item["output"]) for item in chat.sent("function_call_output")]
    assert (task.answer, runs) == ("done", list(range(len(values))))
    assert [each.envelope for each in chat.engine.get("t").calls] == envelopes
    assert chat.column("SELECT status FROM workflow_audit_operations") == ["succeeded"] * len(values)
    assert_views_hold_json(chat)
    return [envelope["data"] for envelope in envelopes]


def assert_views_hold_json(chat):
    for payload in chat.column("SELECT payload FROM workflow_audit_steps"):
        assert json.loads(payload)["version"] == 1


RESULTS = {
    "text": (ODD, ODD),
    "key": ({ODD: ODD}, {ODD: ODD}),
    "key beside a decimal": ({ODD: Decimal("1.10")}, {ODD: "1.10"}),
    "model": (Note.model_construct(text=ODD, tags={}), {"text": ODD, "tags": {}}),
    # Pydantic itself replaces the surrogate's three bytes.
    "key in a model": (Note.model_construct(tags={"\x00\ud800": 1.5}), {"tags": {"\x00\ufffd\ufffd\ufffd": 1.5}}),
    "dataclass": (Line(ODD, Decimal("0.10")), {"text": ODD, "price": "0.10"}),
    "integers": ([2**53 + 1, -(10**400)], [2**53 + 1, -(10**400)]),
    "not finite": ([float("nan"), float("-inf"), 1e308], [None, None, 1e308]),
    "not finite in a model": (Note(text="", tags={"x": float("nan")}), {"text": "", "tags": {"x": None}}),
    "decimal": (Decimal("0.1000000000000000000000001"), "0.1000000000000000000000001"),
    "dates": ([date(1, 1, 1), datetime(2027, 1, 2, 3, 4, tzinfo=UTC)], ["0001-01-01", "2027-01-02T03:04:00Z"]),
    "others": ({1: (UUID(int=0), {2}, b"text")}, {"1": [str(UUID(int=0)), [2], "text"]}),
    "none": (None, None),
    "deep": (nested(99), nested(99)),
    "like an envelope": ({"data": ',"error":{"code":null'}, {"data": ',"error":{"code":null'}),
}


def test_odd_results_reach_the_model_exactly(stored):
    found = results_of(stored, [value for value, _ in RESULTS.values()])
    assert dict(zip(RESULTS, found, strict=True)) == {name: expected for name, (_, expected) in RESULTS.items()}


def test_a_result_that_cannot_be_stored_leaves_its_operation_succeeded(stored):
    for data in results_of(stored, [object(), b"\xff\xfe", 10**5000, nested(200), nested(5000), "x" * 10**7]):
        assert "succeeded and must not be repeated" in data["result_unavailable"]


@pytest.mark.slow
def test_a_result_just_under_the_limit_arrives_whole(stored):
    large = "語" * 9_999_000
    assert results_of(stored, [large]) == [large]


@pytest.mark.parametrize("delivery", ["plain", "stream"])
def test_odd_text_survives_in_input_arguments_errors_and_the_answer(stored, delivery):
    @tool(effect="read")
    def fail(ctx, text: str) -> None:
        """Fail."""
        raise ToolError(ODD, ctx.context[text] + text)

    text = ODD.replace("\ud800", "").replace("\udfff", "")
    calls = [call("fail", text=text), raw_call(ODD, ODD), raw_call("fail", json.dumps({"text": ODD}))]
    stored.start([calls, say(ODD)], tools=[fail], delivery=delivery, instructions=ODD)
    stored.again(ODD, id="t", context={text: ODD}, metadata={text: [ODD]})
    task = stored.engine.get("t")
    assert (task.answer, task.input, task.context, task.metadata) == (ODD, ODD, {text: ODD}, {text: [ODD]})
    assert (task.tool_errors[0].code, task.tool_errors[0].message) == (ODD, ODD + text)
    assert [each.arguments for each in task.calls] == [{"text": text}, ODD, {"text": ODD}]
    assert stored.sent("function_call") == stored.server.generations[0]["output"]
    assert_views_hold_json(stored)


def test_odd_arguments_are_exact_or_refused(stored):
    paid = []

    @tool(scope="call")
    def pay(cents: int, rate: Decimal) -> None:
        """Pay."""
        paid.append((cents, rate))

    cents = [
        "NaN",
        "1e999999999",
        "9" * 5000,
        "1.5",
        "true",
        '"1"',
        "[" * 5000 + "]" * 5000,
        '1,"cents":2',
        str(10**30),
    ]
    calls = [raw_call("pay", f'{{"cents":{each},"rate":0.1000000000000000000001}}') for each in cents]
    task = stored.run([[*calls, *(raw_call("pay", text) for text in ("", "null", "[]"))], say("done")], tools=[pay])
    assert paid == [(10**30, Decimal("0.1000000000000000000001"))]
    assert [failure.code for failure in task.tool_errors] == ["INVALID_ARGUMENTS"] * 11
    assert_views_hold_json(stored)


def test_odd_responses_are_stored_or_refused(stored):
    stored.start([])
    odd_fields = {"model": ODD, "usage": {"input_tokens": 10**30, "output_tokens": "many"}, ODD: [ODD]}
    cases = [
        (Reply(say("done"), fields=odd_fields), None),
        (
            Reply(fields={"output": [{"type": ["odd"]}, say("") | {"content": [None, {"text": 5}, {"text": "done"}]}]}),
            None,
        ),
        (refuse(ODD * 1000), "MODEL_REFUSED"),
        (Reply(error={"code": ODD, "message": {"not": ODD}}), "RESPONSE_FAILED"),
        (raw_call("refund", '{"order":"1"}', ODD), "RESPONSE_FAILED"),
        (Fault.http(400, ODD, ODD), "REQUEST_REJECTED"),
        (Reply(call("refund", order="1"), fields={"extra": nested(200)}), "REQUEST_REJECTED"),
        (Reply(call("refund", order="1"), fields={"extra": float("nan")}), "MODEL_UNAVAILABLE"),
    ]
    for entry, code in cases:
        stored.server.script = [entry]
        task = stored.engine.get(stored.again().id)
        assert (task.answer, task.error and task.error.code) == (None if code else "done", code)
    assert stored.refunds == []
    assert_views_hold_json(stored)


def test_an_odd_typed_answer_is_stored_or_repaired(stored):
    script = [say('{"text":"x","n":' + "[" * 5000), say('{"text":NaN}'), say('{"text":"a\\u0000b\\ud800"}')]

    class Text(BaseModel):
        text: str

    task = stored.run(script, answer=Text)
    assert task.answer == stored.engine.get("t").answer == Text(text="a\x00b\\ud800")
    assert_views_hold_json(stored)


# JSON reads a high surrogate and a low one that follows it as one character, so only one kind is drawn.
texts = st.text(st.sampled_from('\x00\ud800\\"u0{}語\u2028') | st.characters(exclude_categories=["Cs"]), max_size=8)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8)


def test_any_json_goes_through_a_task_unchanged(stored):
    runs = []

    @tool(scope="call")
    def echo(ctx) -> object:
        """Return the context."""
        runs.append(ctx.task_id)
        return ctx.context["value"]

    stored.start([call("echo"), lambda turn: say(json.dumps(turn.outputs[0]["data"]))], tools=[echo])

    @settings(max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(values)
    def check(value):
        task = stored.engine.get(stored.again(context={"value": value}).id)
        assert json.loads(task.answer) == task.calls[0].envelope["data"] == value
        assert runs.count(task.id) == 1

    check()
    assert_views_hold_json(stored)
