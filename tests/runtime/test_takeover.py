"""What a worker leaves behind when its lease lapses, its commit is in doubt, or its task keeps killing it."""

import pytest
from sqlalchemy.exc import ProgrammingError

from tests.support import doomed
from tests.support.clerk import BRIEF, LEASE, PATIENCE, Rig, codes, model, turns
from tests.support.payments import REFUND, Payments, pay_after
from workflow import DatabaseError
from workflow.core.clock import Clock
from workflow.testing import call


@pytest.fixture
def rig(database):
    with Rig(database) as rig:
        yield rig


def test_a_worker_whose_lease_has_lapsed_still_knows_that_its_own_thread_is_alive(rig):
    def stall(point):
        if point == "after commit" and latch.reached.is_set():
            rig.clock.advance(2 * LEASE)

    latch = rig.latch()
    payments = Payments(pay_after(latch))
    task = rig.engine(payments.tool(timeout=BRIEF, reconciler=True), probe=stall).run("clerk", turns(REFUND))
    assert (task.status, len(payments.attempts)) == ("blocked", 1)


@pytest.mark.parametrize("commit", ["first", "claim"])
def test_a_task_goes_on_in_the_same_engine_after_a_commit_that_went_through_was_given_up_on(rig, commit):
    def lose_the_reply(point):
        if point == "after commit" and armed:
            raise armed.pop()

    armed, payments = [], Payments()
    engine = rig.engine(payments.tool(reconciler=True), probe=lose_the_reply)
    engine.run("clerk", turns())
    if commit == "claim":
        engine.submit("clerk", turns(REFUND), id="t")
    armed.append(ProgrammingError("COMMIT", None, Exception("the database stayed away")))
    with pytest.raises(DatabaseError):
        engine.wait("t") if commit == "claim" else engine.run("clerk", turns(REFUND), id="t")
    task = rig.meanwhile(engine.run, "clerk", turns(REFUND), id="t").result(PATIENCE)
    assert (codes(task), payments.refunds) == (["ok"], [("42", 500)])


@pytest.mark.slow
def test_a_crash_loop_does_not_hold_up_a_task_that_shares_its_rolled_back_operation(rig, tmp_path):
    engine = rig.engine(*doomed.agent(tmp_path).tools.values(), clock=Clock())
    engine.submit("clerk", turns(call("poison_row", name="row", kills=99)), id="poison")
    assert any(doomed.resume_in_a_process(rig.url, tmp_path, model().env) for _ in range(5))
    assert engine.get("poison").blocked.reason == "crash_loop"
    assert codes(engine.run("clerk", turns(call("poison_row", name="row", kills=0)))) == ["ok"]
