"""Group commit, leases, and a database that goes away."""

import sqlite3
import time
from contextlib import closing
from threading import Event

import pytest
from sqlalchemy.exc import OperationalError

from tests.support.payments import REFUND, Payments, pay_before
from tests.support.rig import PATIENCE, Rig, codes, turns
from tests.support.waiting import eventually
from workflow import DatabaseError, tool
from workflow.common.clock import Clock
from workflow.database.tables import definitions
from workflow.testing import call
from workflow.wiring import store_at

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


def test_pending_writes_share_a_commit_and_a_bad_one_fails_alone(rig):
    def write(name):
        return store.write(lambda connection: connection.execute(definitions.insert().values(hash=name, body="")))

    def together(*names):
        latch = rig.latch()
        store.write(lambda _: latch.hold())
        latch.wait()
        points.clear()
        pending = [write(name) for name in names]
        latch.open()
        return [type(each.exception(PATIENCE)) for each in pending]

    points = []
    with closing(store_at(rig.url, set_up=True, probe=points.append)) as store:
        store.open()
        assert together("a", "b", "c") == [type(None)] * 3
        assert points.count("after commit") == 2  # the latch's, and theirs
        assert together("d", "a", "e") == [type(None), DatabaseError, type(None)]
    assert rig.column("SELECT hash FROM workflow_definitions ORDER BY hash") == list("abcde")


@pytest.mark.parametrize("point", ["before commit", "after commit"])
def test_a_connection_that_breaks_at_every_commit_repeats_and_loses_nothing(rig, point):
    reached = []

    def break_every_other(at):
        if at == point:
            reached.append(at)
            # After a commit that went through, the retry has nothing to commit and so does not come here.
            if point == "after commit" or len(reached) % 2:
                raise OperationalError("COMMIT", None, ConnectionError("the server closed the connection"))

    payments = Payments()
    task = rig.engine(payments.tool(), probe=break_every_other).run("clerk", turns(REFUND))
    assert (task.answer, payments.refunds, rig.outcomes(), len(rig.requests)) == ("done", [("42", 500)], ["ok"], 2)
    assert len(reached) >= 4


def test_a_result_in_hand_survives_dropped_connections(_schema_url):
    with Rig(_schema_url) as rig:
        payments = Payments(lambda service: (service(), rig.query(f"SELECT pg_terminate_backend(pid) {OTHERS}")))
        assert codes(rig.run([payments.tool()], REFUND, REFUND)) == ["ok", "replayed"]
        assert (payments.refunds, rig.outcomes()) == ([("42", 500)], ["ok"])


@pytest.mark.slow
def test_a_result_in_hand_survives_a_crash_and_restart_of_postgres(own_postgres):
    with Rig(own_postgres.url) as rig:
        latch, returned = rig.latch(), Event()
        payments = Payments(pay_before(latch))
        engine = rig.engine(payments.tool(), probe=lambda point: point == "after the tool refund" and returned.set())
        held = rig.run_until(latch, engine, REFUND, REFUND)
        own_postgres.stop("immediate")
        latch.open()
        assert returned.wait(PATIENCE)
        own_postgres.start()
        assert codes(held.result(PATIENCE)) == ["ok", "replayed"]
        assert (payments.refunds, rig.outcomes()) == ([("42", 500)], ["ok"])


@pytest.mark.slow
def test_a_result_in_hand_outlasts_another_programs_lock_on_sqlite(tmp_path):
    with Rig(f"sqlite:///{tmp_path / 'log.db'}") as rig, closing(sqlite3.connect(tmp_path / "log.db")) as other:
        latch = rig.latch()
        held = rig.run_until(latch, rig.engine(Payments(pay_before(latch)).tool()), REFUND)
        other.execute("BEGIN IMMEDIATE")
        latch.open()
        with pytest.raises(TimeoutError):
            held.result(6)  # past the driver's own patience with a lock
        other.rollback()
        assert (codes(held.result(PATIENCE)), rig.outcomes()) == (["ok"], ["ok"])


def test_a_tool_that_blocks_the_event_loop_keeps_the_lease(rig):
    def expiry():
        return rig.column("SELECT expires_at FROM workflow_workers")[0]

    @tool(scope="call")
    async def blocking() -> bool:
        first = expiry()
        return eventually(lambda: time.time() > first and expiry() > time.time())

    task = rig.engine(blocking, clock=Clock(), lease=0.4).run("clerk", turns(call("blocking")))
    assert codes(task) == ["ok"]


def test_a_worker_that_wakes_after_losing_its_task_can_start_nothing(rig):
    latch, payments = rig.latch(), Payments()
    frozen = rig.engine(payments.tool(key=None, scope="call", authorize=lambda ctx, **_: latch.hold() or True))
    rig.run_until(latch, frozen, REFUND)
    successor = rig.successor(payments.tool(key=None, scope="call", approval=True))
    assert successor.resume()[0].blocked.reason == "approval"
    latch.open()
    eventually(lambda: frozen.wait("held"))
    frozen.close()
    assert (payments.attempts, successor.get("held").status) == ([], "blocked")


def test_a_worker_is_fenced_even_if_nobody_has_written_since_it_lost_the_task(rig):
    latch, payments = rig.latch(), Payments()
    asked = []

    def authorize(ctx, **_):
        asked.append(ctx)
        return len(asked) == 1 and (latch.hold() or True)

    held = rig.run_until(latch, rig.engine(payments.tool(authorize=authorize)), REFUND)
    # Takes the task back from the frozen worker, but has no agent to run it with.
    rig.open(rig.agent(name="other"), clock=rig.later()).resume()
    latch.open()
    assert (codes(held.result(PATIENCE)), payments.attempts) == (["NOT_AUTHORIZED"], [])
