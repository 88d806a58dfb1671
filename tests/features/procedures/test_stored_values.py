"""The function is given the values that were stored, and no others in their place."""

from datetime import date
from decimal import Decimal
from uuid import uuid4

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from workflow import Caller, ResultWithheld, procedure, tool


class Price(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


class Login(BaseModel):
    token: SecretStr


class Renamed(BaseModel):
    cents: int = Field(default=0, serialization_alias="amount")


class Excluded(BaseModel):
    cents: int = Field(default=0, exclude=True)


class Whole(BaseModel):
    model_config = ConfigDict(populate_by_name=True)

    amount: Decimal = Field(validation_alias="Amount")
    day: date = Field(alias="Day")
    tags: set[int]
    note: str = ""


def giving(value, kind, calls):
    def quote() -> kind:
        calls.append("quote")
        return value

    return tool(quote, scope="call")


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (Price(cents=5), "a validator changes its value"),
        (Login(token="hunter22"), "does not keep the value of a SecretStr"),
        (Renamed(cents=5), "does not keep Renamed.cents"),
        (Excluded(cents=5), "does not keep Excluded.cents"),
    ],
)
def test_a_result_that_its_type_would_alter_is_not_given_until_that_is_mended(run, sqlite_rig, value, said):
    calls = []
    quote = giving([value], list[type(value)], calls)
    engine, task = run(lambda call: calls.append(call(quote)), quote)
    assert (said in task.error.message, calls) == (True, ["quote"])
    mended = giving([value], list[dict], calls)
    engine = sqlite_rig.open(procedure(lambda call: call(mended), tools=[mended], name="job"))
    engine.retry("job")
    assert (engine.wait("job").answer, calls) == ([value.model_dump(mode="json", by_alias=True)], ["quote"])


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_result_that_its_type_keeps_is_given(run, as_dict):
    given, fields = [], {"Amount": "1.10", "Day": "2026-01-02", "tags": [16, 8, 0]}
    quote = giving(fields if as_dict else Whole(**fields), Whole, [])
    run(lambda call: given.append(call(quote)), quote)
    assert given == [Whole(**fields)]


def test_an_answer_that_its_type_would_alter_is_plain_json(run):
    def job(call) -> Price:
        return Price(cents=5)

    assert run(job)[1].answer == {"cents": 500}


def test_an_argument_that_differs_each_time_fails_the_task_before_any_call(sqlite_rig, shop):
    class Order(BaseModel):
        id: str = Field(default_factory=lambda: uuid4().hex)

    @procedure(tools=shop.tools())
    def job(call: Caller, order: Order):
        call(shop.charge, customer=order.id)

    engine = sqlite_rig.open(job)
    assert ("differs each time" in engine.run(job, {"order": {}}).error.message, shop.done) == (True, [])
    assert engine.run(job, {"order": Order()}).status == "completed"


def test_a_result_that_is_erased_under_it_blocks_the_task_and_says_how_to_go_on(sqlite_rig, shop):
    tools, arguments = shop.tools(provision={"approval": True}), {"customer": "c1", "cents": 900}
    engine = sqlite_rig.open(onboard := shop.onboard(tools))
    engine.cancel(engine.run(onboard, arguments, id="first").id)
    engine.run(onboard, arguments, id="job")
    engine.erase("first", reason="Asked")
    engine.approve("job")
    assert "catch ResultWithheld" in engine.wait("job").blocked.message

    @procedure(tools=tools, name="onboard")
    def mended(call: Caller, customer: str, cents: int):
        with pytest.raises(ResultWithheld):
            call(shop.charge, customer=customer, cents=cents)
        call(shop.provision, customer=customer)

    assert (sqlite_rig.open(mended).resume()[0].status, shop.done) == ("completed", ["charge c1", "provision c1"])
