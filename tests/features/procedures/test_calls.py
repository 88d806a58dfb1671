"""What a procedure gives to its tools, and gets back."""

import threading
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from tests.support.rig import PATIENCE, codes
from workflow import Caller, InputError, ResultWithheld, TaskConflict, ToolContext, ToolError, procedure, tool

C1 = {"customer": "c1", "cents": 900}
ALL_THREE = ["charge c1", "provision c1", "welcome c1"]


class Receipt(BaseModel):
    amount: Decimal
    day: date


def test_each_step_runs_once_and_no_model_is_asked(rig, shop):
    engine = rig.open(onboard := shop.onboard())
    task = engine.run(onboard, C1, id="signup")
    assert (task.status, task.input, task.answer) == ("completed", C1, {"receipt": "charge-c1"})
    assert engine.run(onboard, '{"cents": 900, "customer": "c1"}', id="signup").answer == task.answer
    assert (shop.done, shop.runs, rig.requests, engine.verify()) == (ALL_THREE, 1, [], [])
    assert codes(engine.run(onboard, C1)) == ["replayed"] * 3
    assert shop.done == ALL_THREE
    with pytest.raises(TaskConflict):
        engine.run(onboard, C1 | {"cents": 1}, id="signup")


def test_a_submitted_one_is_run_by_a_worker(rig, shop):
    engine = rig.open(onboard := shop.onboard())
    ids = [engine.submit(onboard, {"customer": f"c{number}", "cents": 1}).id for number in range(20)]
    engine.work(until_idle=True)
    assert {task.status for task in engine.get_many(ids)} == {"completed"}
    assert len(shop.done) == len(set(shop.done)) == 60


def test_arguments_results_and_the_answer_have_their_types(sqlite_rig):
    @tool(scope="call")
    async def bill(amount: Decimal, day: date) -> Receipt:
        return Receipt(amount=amount, day=day)

    @procedure(tools=[bill])
    def invoice(call: Caller, amount: Decimal, day: date = date(2027, 1, 2)) -> list[Receipt]:
        receipt = call(bill, amount, day)
        assert isinstance(receipt, Receipt)
        return [receipt]

    engine, long = sqlite_rig.open(invoice), "1234567890.12345678901234567"
    expected = [Receipt(amount=Decimal(long), day=date(2027, 1, 2))]
    assert engine.run(invoice, {"amount": Decimal(long)}).answer == expected
    assert engine.get(engine.run(invoice, f'{{"amount": {long}}}').id).answer == expected


def test_a_result_is_read_from_its_json_in_the_first_run_too(run):
    @tool(effect="read")
    def pair():
        return {1: (2, 3)}

    def job(call):
        call(pair).clear()
        return repr(call(pair))

    _, task = run(job, pair)
    assert task.answer == "{'1': [2, 3]}"
    assert task.calls[0].envelope["data"] == {"1": [2, 3]}


def test_the_caller_knows_its_task(sqlite_rig):
    @procedure
    def who(call):
        return [call.task_id, call.tenant, call.context]

    assert sqlite_rig.open(who).run(who, {}, id="t", tenant="acme", context={"a": 1}).answer == ["t", "acme", {"a": 1}]


def test_one_procedure_can_be_a_part_of_another(run, shop):
    onboard = shop.onboard()
    _, task = run(lambda call: [onboard(call, name, 5) for name in "ab"], *onboard.tools.values())
    assert (task.answer, len(shop.done)) == ([{"receipt": "charge-a"}, {"receipt": "charge-b"}], 6)


@pytest.mark.parametrize(
    ("input", "options", "said"),
    [
        ({"customer": "c1"}, {}, "cents"),
        (C1 | {"cents": "900"}, {}, "cents: must be integer"),
        (C1 | {"colour": "red"}, {}, "colour"),
        ("Charge c1", {}, "not valid JSON"),
        ([C1], {}, "must be a dict"),
        (C1 | {"cents": object()}, {}, "no JSON form"),
        (C1, {"thread": "t"}, "thread is for a model"),
        (C1, {"follows": "t"}, "follows is for a model"),
        (C1, {"model": "m"}, "model is for a model"),
        (C1, {"files": [__file__]}, "files is for a model"),
    ],
)
def test_a_submission_that_does_not_fit_is_refused_and_not_stored(sqlite_rig, shop, input, options, said):
    engine = sqlite_rig.open(onboard := shop.onboard())
    for submit in engine.run, engine.submit:
        with pytest.raises(InputError, match=said):
            submit(onboard, input, **options)
    assert (engine.list(), shop.runs) == ([], 0)


def test_its_task_has_no_history_to_follow_up(sqlite_rig, shop):
    engine = sqlite_rig.open(onboard := shop.onboard(), sqlite_rig.agent())
    engine.run(onboard, C1, id="signup")
    with pytest.raises(InputError, match="has no model"):
        engine.run("clerk", "[]", follows="signup")


@pytest.mark.parametrize("options", [{"effect": "read"}, {"key": "number"}])
def test_all_makes_calls_side_by_side(rig, options):
    together = threading.Barrier(3, timeout=PATIENCE)

    @tool(**options)
    def meet(number: int) -> int:
        together.wait()
        return number * 2

    @procedure(tools=[meet])
    def job(call):
        return [call.all(*(call.of(meet, number=number) for number in range(3))), call.all()]

    engine = rig.open(job)
    assert (engine.run(job, {}).answer, engine.verify()) == ([[0, 2, 4], []], [])


def test_all_makes_one_operation_of_two_calls_with_one_key(run, shop):
    charge = shop.tool("charge")
    _, task = run(lambda call: call.all(*[call.of(charge, customer="c1")] * 2), charge)
    assert (codes(task), shop.done) == (["ok", "replayed"], ["charge c1"])


def test_all_sees_every_call_to_its_end_before_it_raises(run, shop):
    tools, shop.errors["charge"] = shop.tools(), [ToolError("DECLINED", "No")]

    def job(call):
        try:
            call.all(call.of(shop.charge, customer="c1"), call.of(shop.welcome, customer="c1"))
        except ToolError as error:
            return [error.code, list(shop.done)]

    assert run(job, *tools)[1].answer == ["DECLINED", ["welcome c1"]]


def test_all_can_return_the_errors(run, shop):
    tools, shop.errors["charge"] = shop.tools(), [ToolError("DECLINED", "No")]

    def job(call):
        calls = (call.of(each, customer="c1") for each in (shop.charge, shop.welcome))
        return list(map(str, call.all(*calls, return_errors=True)))

    assert run(job, *tools)[1].answer == ["DECLINED: No", "{'id': 'welcome-c1'}"]


def test_a_validator_that_converts_is_not_run_twice_on_an_amount(sqlite_rig):
    charged, cents = [], Annotated[int, AfterValidator(lambda dollars: dollars * 100)]

    @tool(scope="task")
    def charge(amount: cents) -> None:
        charged.append(amount)

    @procedure(tools=[charge])
    def pay(call: Caller, amount: cents):
        call(charge, amount=amount)

    task = sqlite_rig.open(pay).run(pay, {"amount": 5})
    assert "A validator of charge changes its value" in task.error.message
    assert charged == []


def test_a_result_that_is_gone_is_raised_unless_the_tool_returns_nothing(sqlite_rig, shop):
    charge = shop.tool("charge")

    @tool(key="customer")
    def mail(ctx: ToolContext, customer: str) -> None:
        shop.done.append("mail")

    @procedure(tools=[charge, mail])
    def job(call):
        call(mail, customer="c1")
        try:
            return call(charge, customer="c1")["id"]
        except ResultWithheld as error:
            return str(error)

    engine = sqlite_rig.open(job)
    engine.erase(engine.run(job, {}).id, reason="Asked")
    assert "must not be repeated, but its result was erased" in engine.run(job, {}).answer
    assert shop.done == ["mail", "charge c1"]
