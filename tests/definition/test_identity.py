import itertools
import runpy
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from http import HTTPStatus
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, SecretStr

from workflow.definition.tool import tool


class Card(BaseModel):
    number: str = Field(alias="pan")
    holder: str


def refund(order_id: str, cents: int = 1, note: str | None = None): ...


by_function = tool(key=lambda ctx, order_id, **_: order_id)(refund)


def identify(declared, arguments=None, **place):
    place = {"tenant": "acme", "task_id": "t1", "call_id": "c1"} | place
    return declared.identifier.identify(arguments or {"order_id": "42", "cents": 500}, salt=None, **place)


def operation(key):
    return identify(by_function, key=key).operation_id


def test_stored_ids_never_change():
    # A failure here means that a release would repeat every stored operation. Fix the code, not these values.
    every_kind = (
        ["台", True, None, Decimal("-1.50"), 0.1, b"x", UUID(int=1), {2, 1}, {"b": 1, "a": 2}],
        [date(2026, 1, 2), datetime(2026, 1, 2), datetime(2026, 1, 2, tzinfo=UTC), time(1), timedelta(1)],
        Card(pan="4", holder="h"),
    )
    found = [
        identify(tool(key="order_id")(refund)).operation_id,
        identify(tool(key="order_id")(refund)).digest,
        identify(tool(scope="task")(refund)).operation_id,
        identify(tool(scope="call")(refund)).operation_id,
        operation(every_kind),
    ]
    assert found == [
        "op_f1148becb68d5a7b264ed971476b2c8e",
        "3ff1471d56e7ba78",
        "op_4e0d211f48c75f080c2adf03a5078fd7",
        "op_248e72cae0e15d2e0132a0bc326f6854",
        "op_3e8623bbcc46d3ae0cd8fd47494552ba",
    ]


@pytest.mark.parametrize(
    ("options", "other_call", "other_task", "other_amount"),
    [
        ({"key": "order_id"}, True, True, True),
        ({"key": "order_id", "scope": "task"}, True, False, True),
        ({"scope": "task"}, True, False, False),
        ({"scope": "call"}, False, False, True),
    ],
)
def test_the_declaration_decides_what_is_the_same_operation(options, other_call, other_task, other_amount):
    declared = tool(**options)(refund)
    first = identify(declared).operation_id
    assert (identify(declared, call_id="c2").operation_id == first) is other_call
    assert (identify(declared, task_id="t2").operation_id == first) is other_task
    assert (identify(declared, {"order_id": "42", "cents": 1}).operation_id == first) is other_amount
    assert identify(declared, tenant=None).operation_id != first


def test_the_digest_covers_compared_arguments_that_are_not_none():
    everything, narrow = tool(key="order_id")(refund), tool(key="order_id", compare="cents")(refund)
    noted = {"order_id": "42", "cents": 500, "note": "again"}
    assert identify(everything, noted).digest != identify(everything).digest
    assert identify(everything, noted | {"note": None}).digest == identify(everything).digest
    assert identify(narrow, noted).digest == identify(narrow).digest


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Decimal("1.50"), 1.5),
        (100, Decimal("1e2")),
        (2**70, 2.0**70),
        (0, -0.0),
        (datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1, 8, tzinfo=timezone(timedelta(hours=8)))),
        ({"a": 1, "b": {0, 8}}, {"b": {8, 0}, "a": 1}),
        (HTTPStatus.OK, 200),
        (SecretStr("x"), "x"),
    ],
)
def test_equal_values_name_one_operation(one, other):
    assert operation(one) == operation(other)


def test_different_values_name_different_operations():
    long = "1." + "0" * 60
    keys = [1, "1", True, [1], {1}, {"1": 1}, {1: 1}, ["number", "1e0"], ("a", "b"), ("a,b",), "", [""], -1, 10]
    keys += [Decimal(long + "1"), Decimal(long + "2"), SecretStr("a"), SecretStr("b"), "\ud83d\ude00", "\U0001f600"]
    keys += [datetime.min, datetime.min.replace(tzinfo=UTC), date.min, "0001-01-01"]
    for one, other in itertools.combinations(keys, 2):
        assert operation(one) != operation(other), (one, other)


@pytest.mark.parametrize("key", [None, (None, None), (), object(), float("nan"), [iter("a")]])
def test_a_key_that_is_null_or_unstable_is_refused(key):
    with pytest.raises(ValueError, match=r"null|stable"):
        operation(key)


def test_auditors_see_the_key_without_sensitive_values():
    def charge(order_id: str, card: Card, day: date): ...

    def shown(**options):
        arguments = {"order_id": "42", "card": Card(pan="4111", holder="h"), "day": date(2026, 1, 2)}
        return identify(tool(**options)(charge), arguments, key="4111").key

    assert shown(key="day") == "2026-01-02"
    assert shown(key=("order_id", "day"), sensitive="day") == ["42", "***"]
    assert shown(scope="task") is None
    for name in ("pan", "number"):
        assert shown(key="card", sensitive=name) == {"number": "***", "holder": "h"}
        assert shown(key=lambda ctx, card, **_: card.number, sensitive=name) == "***"


def test_the_key_signature_changes_when_old_operations_could_look_new(tmp_path):
    files = (tmp_path / f"app{number}.py" for number in itertools.count())

    def signature(options, parameters="a: str, b: int", before=""):
        path = next(files)
        path.write_text(f"def f({parameters}): ...\n{before}\ndeclared = tool({options})(f)")
        keying = runpy.run_path(str(path), {"tool": tool, "UUID": UUID})["declared"].keying
        return keying and (keying.signature, keying.source)

    assert signature("effect='read'") is signature("scope='call'") is None
    assert signature("key='a'") == signature("key=['a'], timeout=1", "c: bool, a: str | None")
    lower = "key=lambda ctx, a, **_: a.lower()"
    assert signature(lower) == signature(f"authorize=lambda ctx, **_: True, {lower}, approval=lambda ctx, **_: 0")
    different = [
        signature("key='a'"),
        signature("key='a'", "a: int"),
        signature("key='a'", "a: UUID"),
        signature("key='a', scope='task'"),
        signature("key=('a', 'b')"),
        signature("key=('b', 'a')"),
        signature("scope='task'"),
        signature(lower),
        signature(lower, "a: bytes"),
        signature(lower.replace("lower", "upper")),
        signature("key=lambda ctx, a, **_: max(a, key=lambda x: 1)"),
        signature("key=lambda ctx, a, **_: min(a, key=lambda x: 1)"),
    ]
    assert len(set(different)) == len(different)
