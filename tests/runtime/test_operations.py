"""Which calls are the same operation, and what happens when they meet."""

import pytest

from tests.support.payments import REFUND, Payments, decline, pay_after, pay_and_drop
from tests.support.rig import PATIENCE, codes, data, turns
from tests.support.waiting import eventually
from workflow import ToolContext, tool
from workflow.testing import call, raw_call

SMALLER = call("refund", order_id="42", cents=100)
OTHER = call("refund", order_id="43", cents=500)


def test_a_key_names_one_operation_in_every_turn_and_task_of_a_tenant(rig):
    payments = Payments()
    engine = rig.engine(payments.tool())
    first = engine.run("clerk", turns([REFUND, REFUND], REFUND), tenant="acme")
    second = engine.run("clerk", turns([REFUND, OTHER]), tenant="acme")
    assert (codes(first), codes(second)) == (["ok", "replayed", "replayed"], ["replayed", "ok"])
    assert data(first) == [{"refunded": 500}] * 3
    assert payments.refunds == [("42", 500), ("43", 500)]
    assert [codes(engine.run("clerk", turns(REFUND), tenant=tenant)) for tenant in ("globex", "initech")] == [
        ["ok"]
    ] * 2
    assert len(payments.refunds) == 4


@pytest.mark.parametrize(
    ("declared", "in_one_task", "in_the_next"),
    [
        ({"key": "order_id"}, ["ok", "replayed", "OPERATION_CONFLICT"], "replayed"),
        ({"key": "order_id", "compare": ()}, ["ok", "replayed", "replayed"], "replayed"),
        ({"key": ("order_id", "cents")}, ["ok", "replayed", "ok"], "replayed"),
        ({"key": "order_id", "scope": "task"}, ["ok", "replayed", "OPERATION_CONFLICT"], "ok"),
        ({"key": None, "scope": "task"}, ["ok", "replayed", "ok"], "ok"),
        ({"key": None, "scope": "call"}, ["ok", "ok", "ok"], "ok"),
    ],
    ids=["key", "compare", "two keys", "key in a task", "task", "call"],
)
def test_the_declaration_says_which_calls_run(rig, declared, in_one_task, in_the_next):
    payments = Payments()
    engine = rig.engine(payments.tool(**declared))
    assert codes(engine.run("clerk", turns([REFUND, REFUND, SMALLER]))) == in_one_task
    assert codes(engine.run("clerk", turns(REFUND))) == [in_the_next]
    assert len(payments.refunds) == [*in_one_task, in_the_next].count("ok")


def test_the_spelling_of_arguments_does_not_make_a_new_operation(rig):
    payments = Payments()
    task = rig.run([payments.tool()], [REFUND, raw_call("refund", '{ "cents": 500, "order_id": "\\u00342" }')])
    assert (codes(task), payments.refunds) == (["ok", "replayed"], [("42", 500)])


def test_a_key_function_may_use_the_context_and_one_that_raises_runs_nothing(rig):
    def ticket(ctx, order_id, cents):
        return ctx.context["ticket"]

    payments = Payments()
    engine = rig.engine(payments.tool(key=ticket))
    contexts = [{"ticket": 1}, {"ticket": 1}, {"ticket": 2}, {}, {"ticket": None}]
    told = [codes(engine.run("clerk", turns(REFUND), context=context))[0] for context in contexts]
    assert told == ["ok", "replayed", "ok", "TOOL_EXECUTION_FAILED", "INVALID_ARGUMENTS"]
    assert len(payments.refunds) == 2


def test_two_agents_that_share_a_tool_share_its_operations(rig):
    payments = Payments()
    refund = payments.tool()
    engine = rig.open(rig.agent(refund), rig.agent(refund, name="manager"))
    assert [codes(engine.run(name, turns(REFUND))) for name in ("clerk", "manager")] == [["ok"], ["replayed"]]
    assert payments.refunds == [("42", 500)]


def test_after_a_definite_failure_a_new_call_tries_again_under_a_new_idempotency_key(rig):
    payments = Payments(decline)
    task = rig.run([payments.idempotent_tool()], REFUND, SMALLER, SMALLER)
    assert codes(task) == ["DECLINED", "ok", "replayed"]
    assert len(set(payments.keys)) == 2
    assert rig.operations() == [("succeeded", 2, "tool")]


def test_reads_are_never_deduplicated(rig):
    seen = []

    @tool(effect="read")
    def balance(ctx: ToolContext) -> int:
        seen.append(ctx.operation_id)
        return len(seen)

    assert data(rig.run([balance], call("balance"), call("balance"))) == [1, 2]
    assert (seen, rig.operations()) == ([None, None], [])


def test_tasks_that_meet_an_operation_in_flight_wait_without_a_slot_and_wake(rig):
    latch = rig.latch()
    payments = Payments(pay_after(latch))
    engine = rig.engine(payments.tool())
    held = rig.run_until(latch, engine, REFUND)
    for id, reply in {"a": REFUND, "b": SMALLER, "c": OTHER}.items():
        engine.submit("clerk", turns(reply), id=id)
    resuming = rig.meanwhile(engine.resume, concurrency=1)
    eventually(lambda: engine.get("c").status == "completed")
    assert [engine.get(id).waiting.reason for id in "ab"] == ["operation"] * 2
    latch.open()
    assert [codes(task) for task in resuming.result(PATIENCE)] == [["replayed"], ["OPERATION_CONFLICT"], ["ok"]]
    assert codes(held.result(PATIENCE)) == ["ok"]
    assert payments.refunds == [("43", 500), ("42", 500)]


def test_a_waiting_task_takes_the_operation_over_when_its_attempt_fails(rig):
    latch = rig.latch()
    payments = Payments(lambda service: (latch.hold(), decline(service)))
    engine = rig.engine(payments.tool())
    held = rig.run_until(latch, engine, REFUND)
    engine.submit("clerk", turns(REFUND), id="second")
    waiting = rig.meanwhile(engine.wait, "second")
    eventually(lambda: engine.get("second").waiting)
    latch.open()
    assert (codes(held.result(PATIENCE)), codes(waiting.result(PATIENCE))) == (["DECLINED"], ["ok"])
    assert payments.refunds == [("42", 500)]


def test_a_task_that_meets_an_unknown_operation_waits_for_its_resolution(rig):
    payments = Payments(pay_and_drop)
    engine = rig.engine(payments.tool())
    first, second = (engine.run("clerk", turns(REFUND), id=id) for id in "ab")
    assert (second.status, codes(second)) == ("waiting", [None])
    assert second.waiting.operation_id == first.blocked.operation_id
    engine.resolve(first.blocked.operation_id, applied={"refunded": 500})
    assert [codes(task) for task in engine.resume()] == [["ok"], ["replayed"]]
    assert payments.refunds == [("42", 500)]


def test_many_tasks_on_two_workers_race_for_one_operation_and_one_runs_it(rig):
    payments = Payments()
    engines = [rig.engine(payments.tool()) for _ in range(2)]
    running = [rig.meanwhile(engines[number % 2].run, "clerk", turns(REFUND)) for number in range(12)]
    assert sorted(codes(each.result(PATIENCE))[0] for each in running) == ["ok"] + ["replayed"] * 11
    assert payments.refunds == [("42", 500)]
