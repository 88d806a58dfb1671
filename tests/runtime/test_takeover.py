"""What a worker leaves behind when its lease lapses, its commit is in doubt, or its task keeps killing it."""

from threading import Event

import pytest
from sqlalchemy.exc import ProgrammingError

from tests.support import doomed
from tests.support.payments import REFUND, Payments, drop, pay, pay_after
from tests.support.rig import BRIEF, LEASE, PATIENCE, Rig, codes, turns
from tests.support.waiting import eventually
from workflow import DatabaseError, DecisionRefused
from workflow.common.clock import Clock
from workflow.ledger import attempt as attempts
from workflow.testing import call


def test_a_worker_whose_lease_has_lapsed_still_knows_that_its_own_thread_is_alive(rig):
    def stall(point):
        if point == "after commit" and latch.reached.is_set():
            rig.clock.advance(2 * LEASE)

    latch = rig.latch()
    payments = Payments(pay_after(latch))
    task = rig.engine(payments.tool(timeout=BRIEF, reconciler=True), probe=stall).run("clerk", turns(REFUND))
    assert (task.status, len(payments.attempts)) == ("blocked", 1)


@pytest.mark.parametrize("commit", ["first", "claim"])
@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("cue", "status"),
    [(None, "started"), pytest.param(drop, "started", marks=pytest.mark.slow), (pay, "succeeded")],
    ids=["not entered", "raised", "paid"],
)
@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True)
def test_the_end_of_an_attempt_is_stored_when_a_database_that_was_given_up_on_is_back(rig, monkeypatch, cue, status):
    def fail(point):
        if point == "after commit" and not (cue or refused) and ready and rig.operations():
            away.set()
        elif not (point == "before commit" and away.is_set()):
            return
        refused.append(point)
        raise ProgrammingError("COMMIT", None, Exception("the database stayed away"))

    monkeypatch.setattr(attempts, "_STORE_AGAIN_SECONDS", 0.01)
    away, refused, ready = Event(), [], False
    payments = Payments(*[lambda service: (away.set(), cue(service))] if cue else [])
    engine = rig.engine(payments.tool(reconciler=True), probe=fail)
    ready = engine.run("clerk", turns())
    with pytest.raises(DatabaseError):
        engine.run("clerk", turns(REFUND), id="t")
    eventually(lambda: len(refused) > 2)
    away.clear()
    ended = """SELECT status FROM workflow_operations WHERE attempts IS NULL OR attempts LIKE '%"open":[]%'"""
    eventually(lambda: rig.column(ended) == [status])
    assert (codes(engine.wait("t")), payments.refunds) == (["ok"], [("42", 500)])


def test_closing_does_not_wait_for_a_database_that_refuses_the_end_of_an_attempt(sqlite_url):
    def fail(point):
        if point == "before commit" and payments.refunds:
            raise ProgrammingError("COMMIT", None, Exception("the disk is full"))

    payments = Payments()
    with Rig(sqlite_url) as rig:
        engine = rig.engine(payments.tool(timeout=2 * PATIENCE), probe=fail)
        with pytest.raises(DatabaseError):
            engine.run("clerk", turns(REFUND))
        rig.meanwhile(engine.close).result(PATIENCE)
        assert rig.operations() == [("started", 1, None)]


@pytest.mark.slow
def test_a_start_that_was_never_stored_does_not_end_the_attempt_that_takes_its_number(rig, monkeypatch):
    def fail(point):
        if point == "before commit" and armed:
            raise armed.pop()

    def arm_once(ctx, **_):
        armed.extend([ProgrammingError("COMMIT", None, Exception("the disk is full"))] * (not held_back))
        return True

    armed, held_back, latch = [], [], rig.latch()
    monkeypatch.setattr(attempts.RunningAttempt, "_record_late", lambda *given: held_back.append(given))
    engine = rig.engine(Payments(pay_after(latch)).tool(authorize=arm_once), probe=fail)
    with pytest.raises(DatabaseError):
        engine.run("clerk", turns(REFUND), id="held")
    monkeypatch.undo()
    rig.run_until(latch, engine, REFUND)
    abandoned, result = held_back[0]
    recorded = abandoned._attempts.stragglers[abandoned]
    abandoned._record_late(result)
    assert recorded.wait(PATIENCE)
    rig.clock.advance(100)
    with pytest.raises(DecisionRefused, match="still running"):
        engine.resolve(abandoned.operation.id, not_applied=True)


@pytest.mark.slow
def test_a_crash_loop_does_not_hold_up_a_task_that_shares_its_rolled_back_operation(rig, tmp_path):
    engine = rig.engine(*doomed.agent(tmp_path).tools.values(), clock=Clock())
    engine.submit("clerk", turns(call("poison_row", name="row", kills=99)), id="poison")
    assert any(doomed.resume_in_a_process(rig.url, tmp_path, rig.server.env) for _ in range(5))
    assert engine.get("poison").blocked.reason == "crash_loop"
    assert codes(engine.run("clerk", turns(call("poison_row", name="row", kills=0)))) == ["ok"]
