"""The other features serve a procedure as they serve an agent."""

import threading

import pytest
from pydantic import BaseModel, SecretStr

from tests.support.backups import Backup
from tests.support.rig import codes, data, turns
from workflow import (
    Applied,
    Caller,
    Cap,
    DecisionRefused,
    Engine,
    NotApplied,
    Pending,
    Sleep,
    Task,
    ToolContext,
    ToolError,
    procedure,
    tool,
)
from workflow.testing import call as model_call
from workflow.testing import say

pytestmark = pytest.mark.slow

C1 = {"customer": "c1", "cents": 900}
ALL_THREE = ["charge c1", "provision c1", "welcome c1"]
CARD = "4242424242424242"


class Verdict(BaseModel):
    cents: int


def test_a_call_is_approved_as_it_is_or_denied(rig, shop):
    engine = rig.open(onboard := shop.onboard(shop.tools(charge={"approval": True})))
    assert engine.run(onboard, C1, id="job").blocked.arguments == C1
    with pytest.raises(DecisionRefused, match="cannot be edited"):
        engine.approve("job", arguments={"cents": 1})
    engine.deny("job", message="Too much")
    task = engine.wait("job")
    assert (task.error.code, "Too much" in task.error.message, shop.done) == ("APPROVAL_DENIED", True, [])
    engine.retry("job")
    engine.approve(engine.wait("job").id)
    assert (engine.wait("job").status, shop.done) == ("completed", ALL_THREE)


def test_an_unknown_outcome_is_never_raised_and_waits_for_a_verdict(rig, shop):
    shop.errors["charge"] = [ConnectionError("reset")]
    engine = rig.open(onboard := shop.onboard())
    task = engine.run(onboard, C1, id="job")
    assert task.blocked.reason == "outcome_unknown"
    engine.resolve(task.blocked.operation_id, applied={"id": "found"})
    assert (engine.wait("job").answer, shop.done) == ({"receipt": "found"}, ALL_THREE[1:])


def test_it_sleeps_and_waits_for_a_delivery_with_no_thread(rig, shop):
    threads = []

    @tool(effect="read")
    def nap() -> Sleep:
        return Sleep(86_400)

    @tool(key="order")
    def ask(order: str) -> Verdict | Pending:
        shop.done.append("ask")
        return Pending()

    @procedure(tools=[nap, ask])
    def job(call):
        threads.append(threading.current_thread())
        try:
            call(nap)
            return call(ask, order="1").cents
        finally:
            threads.pop()

    engine = rig.open(job)
    assert (engine.run(job, {}, id="job").waiting.reason, threads) == ("sleep", [])
    rig.clock.advance(86_401)
    (task,) = rig.open(job).resume()
    assert (task.waiting.reason, threads) == ("delivery", [])
    engine.deliver(task.waiting.operation_id, result={"cents": 7})
    assert (engine.wait("job").answer, shop.done, engine.verify()) == (7, ["ask"], [])


def test_a_cap_refuses_a_call(rig, shop):
    engine = rig.open(onboard := shop.onboard(shop.tools(charge={"caps": [Cap(1000, of="cents", window=86_400)]})))
    assert engine.run(onboard, C1).status == "completed"
    assert (engine.run(onboard, C1 | {"customer": "c2"}).error.code, shop.done) == ("CAP_EXCEEDED", ALL_THREE)


def test_a_busy_service_is_waited_for(rig, shop):
    shop.errors["charge"] = [ToolError("BUSY", "Later", retry_after=5) for _ in range(5)]
    engine = rig.open(onboard := shop.onboard())
    assert (engine.wait(engine.run(onboard, C1).id).status, shop.done) == ("completed", ALL_THREE)


def test_it_is_undone_and_gives_notice(rig, shop):
    told = []

    @tool
    def finished(task: Task) -> None:
        told.append(task.answer)

    engine = rig.open(onboard := shop.onboard(on_finished=finished))
    engine.undo(engine.run(onboard, C1).id)
    engine.resume()
    assert (shop.done, told, engine.verify()) == ([*ALL_THREE, "refund c1"], [{"receipt": "charge-c1"}], [])


def test_a_cancellation_between_two_calls_stops_the_second(rig, shop):
    tools, latch = shop.tools(), rig.latch()

    @procedure(tools=tools)
    def job(call):
        call(shop.charge, customer="c1")
        latch.hold()
        call(shop.welcome, customer="c1")

    running = rig.meanwhile(rig.open(job).run, job, {}, id="job")
    latch.wait()
    assert rig.operations() == [("succeeded", 1, "tool")]  # before the function was given it
    rig.output("cancel", "job")
    latch.open()
    assert (running.result().status, shop.done) == ("cancelled", ["charge c1"])


def test_a_frozen_function_makes_no_call_once_its_task_is_taken(rig, shop):
    tools, latches = [shop.tool(name, scope="call") for name in ("charge", "welcome")], [latch := rig.latch()]

    @procedure(tools=tools)
    def job(call):
        call(shop.charge, customer="c1")
        latches and latches.pop().hold()
        call(shop.welcome, customer="c1")

    frozen = rig.meanwhile(rig.open(job).run, job, {}, id="job")
    latch.wait()
    assert rig.open(job, clock=rig.later()).resume()[0].status == "completed"
    latch.open()
    assert (frozen.result().status, shop.done) == ("completed", ["charge c1", "welcome c1"])


def test_an_agent_calls_a_procedure_and_its_undo_reaches_it(rig, shop):
    engine = rig.engine(shop.onboard().as_tool())
    task = engine.run("clerk", turns(model_call("onboard", **C1), model_call("onboard", customer="c2", cents="x")))
    assert codes(task) == ["ok", "INVALID_ARGUMENTS"]
    assert data(task)[0] == {"answer": {"receipt": "charge-c1"}, "tool_errors": []}
    (offered,) = rig.requests[0]["tools"]
    assert (offered["description"], [*offered["parameters"]["properties"]]) == (
        "Charge a customer, and set them up.",
        ["customer", "cents"],
    )
    engine.undo(task.id)
    engine.resume()
    assert (shop.done, engine.verify()) == ([*ALL_THREE, "refund c1"], [])


def test_a_procedure_calls_an_agent(rig, shop):
    judge = rig.agent(name="judge", answer=Verdict, model="gpt-5", prices={"input": 1, "output": 1})

    @procedure(tools=[judge.as_tool(), shop.tool("charge")])
    def job(call):
        verdict = call(judge.as_tool(), input=turns(say('{"cents": 7}')))["answer"]
        return call(shop.charge, customer="c1", cents=verdict.cents)["id"]

    engine = rig.open(job)
    task = engine.run(job, {})
    assert (task.answer, task.calls[1].arguments["cents"], len(rig.requests)) == ("charge-c1", 7, 1)
    assert task.usage.total_tokens > 0 and task.cost > 0


def test_a_guard_on_an_undeclared_copy_of_a_child_is_not_passed_over(run, shop):
    onboard = shop.onboard()
    _, task = run(lambda call: call(onboard.as_tool(approval=True), **C1), onboard.as_tool())
    assert ("is not the one in its tools=" in task.error.message, shop.done) == (True, [])


def test_a_retry_starts_a_failed_child_anew_and_repeats_nothing_that_it_did(run, shop):
    tools = [shop.tool(name, scope="task") for name in ("charge", "provision", "welcome")]
    child, shop.errors["welcome"] = shop.onboard(tools).as_tool(), [ToolError("FULL", "No")]
    engine, task = run(lambda call: call(child, **C1)["answer"], child)
    assert task.error.code == "CHILD_FAILED" and "failed with FULL: No" in task.error.message
    engine.retry("job")
    assert (engine.wait("job").answer, shop.done) == ({"receipt": "charge-c1"}, ALL_THREE)


@pytest.mark.parametrize("declared_by", ["tool", "procedure", "secret"])
@pytest.mark.parametrize("as_child", [False, True])
def test_a_sensitive_value_is_shown_nowhere(rig, declared_by, as_child):
    @tool(key="order", sensitive="number" if declared_by == "tool" else ())
    def pay(order: str, number: str) -> str:
        assert number == CARD
        return f"Paid with {number}"

    kind = SecretStr if declared_by == "secret" else str

    @procedure(tools=[pay], sensitive="card" if declared_by == "procedure" else ())
    def checkout(call: Caller, card: kind):
        said = call(pay, order="1", number=card.get_secret_value() if declared_by == "secret" else card)
        raise ValueError(said)

    if as_child:
        engine = rig.engine(checkout.as_tool())
        engine.run("clerk", turns(model_call("checkout", card=CARD)))
    else:
        engine = rig.open(checkout)
        engine.run(checkout, {"card": CARD})
    views = ("tasks", "steps", "calls", "attempts", "operations")
    shown = [str(rig.query(f"SELECT * FROM workflow_audit_{name}")) for name in views]
    shown += [rig.output("show", task.id) for task in engine.list()]
    assert "Paid with" in shown[-1] and CARD not in "".join(shown)
    engine.erase(*engine.ids(), reason="Asked")
    assert (CARD in rig.everything_stored(), engine.verify()) == (False, [])


def test_after_a_restore_a_call_is_not_taken_for_the_lost_one_in_its_place(rig, tmp_path):
    paid = {}

    @tool(effect="read")
    def next_due() -> str:
        return next(name for name in ("ann", "bob") if name not in paid.values())

    @tool(scope="call", settle=0)
    def pay(ctx: ToolContext, name: str) -> None:
        paid[ctx.operation_id] = name

    pay.reconciler(lambda ctx, name: Applied(None) if ctx.operation_id in paid else NotApplied())

    @procedure(tools=[next_due, pay])
    def job(call):
        call(pay, name=call(next_due))

    with Engine([job], rig.url) as engine:
        engine.submit(job, {}, id="job")
    backup = Backup(rig.url, tmp_path)
    with Engine([job], rig.url) as engine:
        engine.resume()
    backup.restore()
    engine = rig.open(job)
    engine.recover(carefully=True)
    task = engine.wait("job")
    assert (task.calls[1].arguments, [*paid.values()]) == ({"name": "bob"}, ["ann"])
    assert task.blocked and task.blocked.reason == "outcome_unknown"
