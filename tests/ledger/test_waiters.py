"""Tasks that want an operation which another task has attempted."""

import pytest

from tests.support.outside import on_the_real_clock
from tests.support.payments import REFUND, Payments, decline, drop, pay_and_drop
from tests.support.rig import PATIENCE, codes, data, turns
from tests.support.waiting import eventually

ONCE = [("42", 500)]


@pytest.mark.parametrize("already_waiting", [False, True], ids=["comes later", "already waiting"])
def test_a_task_that_wants_a_cancelled_tasks_unknown_operation_blocks_with_the_command(rig, already_waiting):
    payments = Payments(pay_and_drop)
    engine = rig.engine(payments.tool())
    operation = engine.run("clerk", turns(REFUND), id="owner").blocked.operation_id
    (engine.run if already_waiting else engine.submit)("clerk", turns(REFUND), id="t")
    engine.cancel("owner")
    engine.resume()
    task = engine.get("t")
    assert task.status == "blocked"
    assert task.blocked.reason == "outcome_unknown"
    assert f"workflow resolve {operation}" in task.blocked.command
    engine.resolve(operation, applied={"refunded": 500})
    assert (data(engine.wait("t")), payments.refunds) == ([{"refunded": 500}], ONCE)


@pytest.mark.parametrize(
    ("cue", "result"), [(pay_and_drop, {"found": 500}), (drop, {"refunded": 500})], ids=["applied", "not applied"]
)
def test_a_task_that_wants_a_cancelled_tasks_unknown_operation_asks_the_reconciler(rig, cue, result):
    def find(ctx, order_id, cents):
        return payments.find(ctx, order_id, cents) if reachable else drop(None)

    payments, reachable = Payments(cue), False
    engine = rig.engine(payments.tool(reconciler=find))
    assert engine.run("clerk", turns(REFUND), id="owner").blocked.reason == "outcome_unknown"
    engine.cancel("owner")
    reachable = True
    task = engine.run("clerk", turns(REFUND))
    assert task.status == "completed"
    assert (data(task), payments.refunds, engine.verify()) == ([result], ONCE, [])


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["resume", "work"])
def test_tasks_that_share_a_key_whose_tool_keeps_declining_are_each_claimed_a_few_times(rig, runner):
    count, latch = 80, rig.latch()
    payments = Payments(lambda service: (latch.hold(), decline(service)), *[decline] * count)
    engine = on_the_real_clock(rig, payments.tool())
    ids = [engine.submit("clerk", turns(REFUND)).id for _ in range(count)]
    running = rig.meanwhile(engine.resume) if runner == "resume" else rig.meanwhile(engine.work, until_idle=True)
    eventually(lambda: engine.counts().get("waiting") == count - 1)
    latch.open()
    running.result(PATIENCE)
    assert [codes(task) for task in engine.get_many(ids)] == [["DECLINED"]] * count
    # A task's token rises with each claim, each release, and each waking between two claims.
    claims = [(token + 1) // 3 for token in rig.column("SELECT token FROM workflow_tasks")]
    assert sum(claims) <= 3 * count
