"""An attempt that outlives its timeout is over only `settle` after it ends, or after its worker is known to be dead."""

import signal
import sqlite3
import tempfile
import time
from contextlib import closing, contextmanager
from threading import Timer

import pytest

from tests.support.outside import LateRequest, on_the_real_clock, shell, stuck_worker
from tests.support.payments import REFUND, Payments, pay_after
from tests.support.rig import BRIEF, Rig, codes, data, turns
from tests.support.waiting import eventually
from workflow import DecisionRefused, Operator

ONCE = [("42", 500)]


@pytest.fixture
def clean_up(tmp_path, monkeypatch):
    """Deletes every temporary file and keeps the folders, as a host's cleaner does."""
    folder = tmp_path / "tmp"
    folder.mkdir()

    def clean_up():
        files = [path for path in folder.rglob("*") if path.is_file()]
        assert files, "the worker keeps its lock elsewhere"
        for path in files:
            path.unlink()

    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return clean_up


def overrun(rig, **options):
    """A live engine whose task is blocked, with its write still held, past the deadline and `settle`."""
    latch = rig.latch()
    payments = Payments(pay_after(latch))
    engine = on_the_real_clock(rig, payments.tool(timeout=0.5, settle=0), **options)
    return engine, engine.run("clerk", turns(REFUND), id="t").blocked.operation_id


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_request_sent_just_before_an_overrunning_worker_ends_gets_its_settle(rig, tmp_path, ending):
    # On the real clock, since it is the worker's own clock that says when it died.
    payments, request, options = Payments(), LateRequest(time.time, lag=2), {"timeout": BRIEF, "settle": 3}
    engine = on_the_real_clock(rig, payments.tool(reconciler=request.find, **options))
    engine.submit("clerk", turns(REFUND), id="t")
    with stuck_worker(rig, tmp_path, **options) as worker:
        eventually(lambda: time.time() > rig.value("SELECT quiet_at FROM workflow_operations"))
        request.send()
        worker.send_signal(ending)
        worker.wait()
    assert (data(engine.wait("t")), payments.attempts) == ([{"found": 500}], [])


def test_a_deleted_lock_file_does_not_let_a_reconciler_rule_out_a_running_attempt(rig, clean_up):
    latch = rig.latch()
    payments = Payments(pay_after(latch))
    assert rig.run([payments.tool(timeout=BRIEF, reconciler=True)], REFUND, id="t").status == "blocked"
    clean_up()
    second = rig.engine(payments.tool(timeout=BRIEF, reconciler=True))
    second.retry("t")
    second.wait("t")
    assert len(payments.attempts) == 1
    latch.open()
    eventually(lambda: rig.operations()[0].status == "succeeded")
    assert (codes(second.wait("t")), payments.refunds) == (["ok"], ONCE)


def test_a_deleted_lock_file_does_not_let_an_operator_rule_out_a_running_attempt(rig, clean_up):
    _, operation = overrun(rig, lease=3)
    clean_up()
    with Operator(rig.url) as operator, pytest.raises(DecisionRefused):
        operator.resolve(operation, not_applied=True)


@pytest.fixture(params=["sqlite", "postgres"])
def outage(request):
    """A rig, and a context in which nobody can write to its database."""
    server = request.getfixturevalue("own_postgres") if request.param == "postgres" else None
    url = server.create_database() if server else request.getfixturevalue("sqlite_url")

    @contextmanager
    def away():
        if server:
            server.stop()
            yield
            server.start()
        else:
            with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
                connection.execute("BEGIN IMMEDIATE")
                yield

    with Rig(url) as rig:
        yield rig, away


@pytest.mark.slow
def test_an_outage_longer_than_the_lease_does_not_end_a_running_attempt(outage):
    def be_the_last_one_back(point):
        if point == "after commit" and operation:
            reconnecting.hold()

    rig, away = outage
    operation, reconnecting = None, rig.latch()
    engine, operation = overrun(rig, lease=4, probe=be_the_last_one_back)
    rig.meanwhile(engine.submit, "clerk", turns())
    reconnecting.wait()
    with away():
        lapsed_at = time.monotonic() + 4.2
        eventually(lambda: time.monotonic() > lapsed_at)
    Timer(1, reconnecting.open).start()
    with Operator(rig.url) as operator, pytest.raises(DecisionRefused):
        operator.resolve(operation, not_applied=True)


@pytest.mark.parametrize("closed", [False, True], ids=["engine idle", "engine closed"])
def test_a_late_success_leaves_its_task_ready_to_go_on_with_no_worker_standing(rig, closed):
    latch = rig.latch()
    payments = Payments(pay_after(latch))
    engine = rig.engine(payments.tool(timeout=BRIEF))
    assert engine.run("clerk", turns(REFUND), id="t").blocked.reason == "outcome_unknown"
    if closed:
        rig.clock.advance(100)  # so that closing does not wait for the attempt
        engine.close()
    latch.open()
    eventually(lambda: rig.operations()[0].status == "succeeded")
    with Operator(rig.url) as operator:
        assert (operator.get("t").status, operator.ids(status="blocked")) == ("queued", [])
    assert "workflow resolve" not in shell(rig, "workflow show t").output
    assert (codes(rig.engine(payments.tool()).wait("t")), payments.refunds) == (["ok"], ONCE)
