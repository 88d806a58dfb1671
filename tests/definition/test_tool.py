from __future__ import annotations

import enum
import functools
import json
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from workflow.common.errors import DefinitionError
from workflow.definition.context import ToolContext
from workflow.definition.tool import tool
from workflow.ledger.policy import Effect, Policy


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Line(BaseModel):
    model_config = ConfigDict(strict=True)
    price: Decimal
    sku: str = "none"

    @field_validator("sku")
    @classmethod
    def known(cls, sku):
        if sku == "crash":
            raise KeyError(sku)
        if sku.startswith("hunter"):
            raise ValueError(f"{sku.upper()} is unknown")
        if sku == "retired-7":
            raise ValueError("is no longer sold")
        return sku


class Tree(BaseModel):
    children: list[Tree]


@tool(effect="read")
def ship(
    count: int = 1,
    weight: float = 0.5,
    day: date | None = None,
    speed: Speed = Speed.SLOW,
    parcel: UUID | None = None,
    lines: list[Line] = Field(default_factory=list),  # noqa: B008
    floor: Literal[0, 1] = 0,
    tree: Tree | None = None,
): ...


def refund(ctx: ToolContext, order_id: str, cents: int):
    return ctx.task_id, order_id, cents


def test_a_tool_stays_callable_and_is_a_write_by_default():
    declared = tool(key="order_id", sensitive="cents", detached=True)(refund)
    assert declared(ToolContext.for_test(task_id="t"), "42", cents=5) == ("t", "42", 5)
    assert declared.policy == Policy(Effect.WRITE, timeout=60, settle=10, max_attempts=3)
    assert declared.takes_context and declared.sensitive == {"cents"} and declared.wire["async"] is True
    assert declared.wire["parameters"]["required"] == ["order_id", "cents"]


def test_local_models_and_descriptions_reach_the_schema():
    class Address(BaseModel):
        city: str

    @tool(effect="read")
    async def send(ctx, to: Address, copies: Annotated[int, Field(description="How many")] = 1) -> Unknown:  # noqa: F821
        """Send it.

        Args:
            to (Address): Where it
                goes: a city.
            copies: Outranked.
        """

    fields = send.wire["parameters"]["properties"]
    assert send.is_async and send.takes_context and send.description == "Send it."
    assert fields["to"] == {"anyOf": [{"$ref": "#/$defs/Address"}], "description": "Where it goes: a city."}
    assert fields["copies"] == {"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "How many"}
    assert send.parse('{"to": {"city": "台北"}, "copies": null}') == {"to": Address(city="台北"), "copies": 1}


def test_json_forms_become_values_and_decimals_stay_exact():
    price = "0.12345678901234567890123456789012345678901"
    values = ship.parse(
        f'{{"count": 5.0, "day": "2026-01-02", "speed": "fast", "parcel": "{UUID(int=1)}",'
        f'"lines": [{{"price": {price}}}, {{"price": "{price}"}}, {{"price": {10**30 + 1}}}]}}'
    )
    assert [line.price for line in values["lines"]] == [Decimal(price), Decimal(price), 10**30 + 1]
    assert type(values["count"]) is int
    assert (values["day"], values["speed"], values["parcel"]) == (date(2026, 1, 2), Speed.FAST, UUID(int=1))
    assert ship.parse('{"lines": null}')["lines"] == []


def test_names_that_pydantic_reserves_work_as_parameters():
    @tool(key="_x")
    def odd(json: int, schema: int, model_config: int, copy: int, _x: int, self: int, p0: int): ...

    given = {name: n for n, name in enumerate(["json", "schema", "model_config", "copy", "_x", "self", "p0"])}
    assert odd.parse(json.dumps(given)) == given


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('{"count": "hunter2', "not valid JSON"),
        ('{"count": 1, "count": 2}', "count: is given twice"),
        ('["hunter2"]', "JSON object"),
        ('{"weight": NaN}', "not finite"),
        ('{"weight": 1e999}', "weight: is too large"),
        ('{"count": 1e999999999}', "count: must be integer"),
        ('{"count": 1e-999999999}', "count: must be integer"),
        ('{"count": 1e9999999999999999999999}', "too large"),
        ('{"count": "5"}', "count: must be integer"),
        ('{"count": true}', "count: must be integer"),
        ('{"floor": true}', "floor: must be 0 or 1"),
        ('{"day": 86400}', "day: must be string or null"),
        ('{"day": "86400"}', "day: "),
        ('{"day": "hunter2"}', "day: "),
        ('{"parcel": "hunter2"}', "parcel: "),
        ('{"speed": "hunter2"}', 'speed: must be "slow" or "fast"'),
        ('{"pin": "hunter2"}', "pin: is not a known field"),
        ('{"lines": [{"price": 1, "pin": "hunter2"}]}', r"lines\[0\].pin: is not"),
        ('{"lines": [{}]}', r"lines\[0\].price: is required"),
        ('{"lines": [{"price": "NaN"}]}', r"lines\[0\].price"),
        ('{"lines": [{"price": 1, "sku": "hunter2"}]}', r"lines\[0\].sku"),
        ('{"lines": [{"price": 1, "sku": "retired-7"}]}', "no longer sold"),
        ('{"lines": [{"price": 1, "sku": "crash"}]}', "could not be checked"),
        ('{"lines": [{"price": 1, "sku": "\\ud800"}]}', "not valid Unicode"),
        pytest.param('{"tree":' + '{"children":[' * 40 + "]}" * 40 + "}", "64 deep", id="deep"),
        pytest.param("[" * 100_000, "64 deep", id="bottomless"),
        pytest.param('{"day": "' + "字" * 400_000 + '"}', "larger than", id="large"),
    ],
)
def test_bad_arguments_are_refused_without_echoing_values(arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        ship.parse(arguments)
    assert "hunter2" not in str(caught.value).lower()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the same operation"),
        ({"effect": "read", "key": "order_id"}, "never deduplicated"),
        ({"effect": "read", "scope": "task"}, "never deduplicated"),
        ({"effect": "reed"}, "Choose one of"),
        ({"key": "order"}, "key names 'order'"),
        ({"key": ()}, "key is empty"),
        ({"key": "order_id", "scope": "call"}, "Remove one"),
        ({"key": "order_id", "compare": ["euros"]}, "compare names 'euros'"),
        ({"key": lambda order_id: order_id}, "key is called as"),
        ({"scope": "task", "exact_key": True}, "exact_key applies to a key"),
        ({"key": "order_id", "operation": "a refund"}, "operation is a name"),
        ({"scope": "task", "effect": "idempotent"}, "set idempotency_window"),
        ({"scope": "task", "idempotency_window": 5}, "needs effect"),
        ({"scope": "task", "name": "two words"}, "Set name="),
        ({"scope": "task", "timeout": float("nan")}, "timeout"),
        ({"scope": "task", "settle": -1}, "settle"),
        ({"scope": "task", "max_attempts": True}, "max_attempts"),
        ({"scope": "task", "concurrency": 0}, "concurrency"),
        ({"scope": "task", "authorize": lambda ctx, order_id: True}, "authorize is called as"),
        ({"scope": "task", "approval": "yes"}, "approval"),
        ({"scope": "task", "retries": 2}, "retries"),
    ],
)
def test_unsafe_options_are_refused_when_defined(options, message):
    with pytest.raises(DefinitionError, match=message):
        tool(**options)(refund)


def test_unusable_functions_are_refused_when_defined():
    def generator():
        yield

    async def awaited(): ...
    def starred(*ids: str): ...
    def bare(order_id): ...
    def late(order_id: str, ctx: ToolContext): ...
    def unresolved(order: Missing): ...  # noqa: F821

    for function, message in [
        (generator, "generator"),
        (awaited, "blocking connection"),
        (functools.wraps(awaited)(lambda: awaited()), "hides an async"),
        (starred, "Name each parameter"),
        (bare, "'order_id' has no annotation"),
        (late, "first"),
        (unresolved, "'order' cannot be resolved"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            tool(effect="transactional", scope="task")(function)


def test_a_reconciler_must_fit_a_tool_whose_outcome_can_be_unknown():
    write = tool(key="order_id")(refund)
    with pytest.raises(DefinitionError, match="reconciler is called as"):
        write.reconciler(lambda ctx, order_id: None)
    with pytest.raises(DefinitionError, match="never unknown"):
        tool(effect="transactional", key="order_id")(refund).reconciler(refund)
    assert write.reconciler(refund) is write.reconcile is refund
