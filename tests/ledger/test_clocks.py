"""Time that must have passed, or must not have, is not taken on a wall clock's word."""

import subprocess
import sys
import time

import pytest

from tests.support.outside import LateRequest, on_the_real_clock, stuck_worker
from tests.support.payments import REFUND, Payments, pay_after, pay_and_drop
from tests.support.rig import PATIENCE, Rig, codes, data, turns
from tests.support.sql import query
from tests.support.waiting import eventually

ONCE = [("42", 500)]

_SHADOW = """
    CREATE OR REPLACE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql
    AS 'SELECT pg_catalog.clock_timestamp() + make_interval(secs => {})'
"""
_COMMAND_AHEAD = """
import runpy, time
real = time.time
time.time = lambda: real() + 120
runpy.run_module("workflow", run_name="__main__")
"""


@pytest.fixture
def stepping(database, monkeypatch):
    """A rig, and a function that steps the clock that its log goes by: the host's, or the Postgres server's."""
    real = time.time

    def step(seconds):
        if database.startswith("sqlite"):
            monkeypatch.setattr(time, "time", lambda: real() + seconds)
        else:
            query(database, _SHADOW.format(seconds))

    step(0)
    with Rig(database if database.startswith("sqlite") else f"{database}%2Cpg_catalog") as rig:
        yield rig, step


def forgetful():
    """A service that pays, loses its reply, and has forgotten the idempotency key when the next request lands."""
    payments = Payments(pay_and_drop, lambda service: payments.refunds.extend(ONCE))
    return payments


@pytest.mark.parametrize("elapsed", [850, 930])
def test_no_rerun_starts_whose_request_could_land_after_the_window(rig, elapsed):
    payments = forgetful()
    engine = rig.engine(payments.idempotent_tool(idempotency_window=1000, timeout=60, settle=100, max_attempts=1))
    engine.run("clerk", turns(REFUND), id="t")
    rig.clock.advance(elapsed)
    engine.retry("t")
    task = engine.wait("t")
    assert payments.refunds == ONCE
    assert task.blocked.reason == "outcome_unknown"


def test_a_rerun_starts_if_its_timeout_and_settle_end_inside_the_window(rig):
    payments = Payments(pay_and_drop)
    engine = rig.engine(payments.idempotent_tool(idempotency_window=1000, timeout=60, settle=100, max_attempts=1))
    engine.run("clerk", turns(REFUND), id="t")
    rig.clock.advance(830)
    engine.retry("t")
    assert (codes(engine.wait("t")), payments.refunds) == (["ok"], ONCE)


@pytest.mark.parametrize("seconds", [120, 86_400])
def test_a_step_ahead_does_not_end_the_attempt_of_a_live_worker(stepping, seconds):
    rig, step = stepping
    latch = rig.latch()
    payments = Payments(pay_after(latch))
    first, second = (on_the_real_clock(rig, payments.tool(reconciler=True)) for _ in range(2))
    held = rig.run_until(latch, first, REFUND)
    step(seconds)
    second.run("clerk", turns())  # its commits read the clock
    rig.meanwhile(second.resume).result(PATIENCE)
    assert len(payments.attempts) == 1
    latch.open()
    assert (codes(held.result(PATIENCE)), payments.refunds) == (["ok"], ONCE)


@pytest.mark.slow
def test_a_step_ahead_does_not_cut_short_the_wait_for_a_killed_workers_request(stepping, tmp_path):
    rig, step = stepping
    payments, request = Payments(), LateRequest(time.monotonic, lag=3)
    engine = on_the_real_clock(rig, payments.tool(reconciler=request.find, timeout=2, settle=4))
    engine.submit("clerk", turns(REFUND), id="t")
    with stuck_worker(rig, tmp_path, timeout=2, settle=4):
        request.send()
    step(120)
    engine.run("clerk", turns())
    assert (data(engine.wait("t")), payments.attempts) == ([{"found": 500}], [])


@pytest.mark.slow
@pytest.mark.parametrize("verdict", ["--not-applied", "--failed"])
def test_an_operator_whose_clock_is_ahead_cannot_rule_out_a_running_attempt(sqlite_url, verdict):
    with Rig(sqlite_url) as rig:
        latch = rig.latch()
        payments = Payments(pay_after(latch))
        held = rig.run_until(latch, on_the_real_clock(rig, payments.tool(), lease=6), REFUND)
        command = ["resolve", payments.attempts[0].operation_id, verdict, "--db", rig.url]
        done = subprocess.run([sys.executable, "-c", _COMMAND_AHEAD, *command], capture_output=True, timeout=PATIENCE)
        assert done.returncode == 2, done.stderr
        latch.open()
        assert (codes(held.result(PATIENCE)), payments.refunds) == (["ok"], ONCE)


@pytest.mark.slow
def test_a_step_back_does_not_reopen_the_idempotency_window(stepping):
    rig, step = stepping
    payments = forgetful()
    engine = on_the_real_clock(rig, payments.idempotent_tool(idempotency_window=4, timeout=1, settle=0, max_attempts=1))
    engine.run("clerk", turns(REFUND), id="t")
    forgotten_at = time.monotonic() + 4
    eventually(lambda: time.monotonic() > forgotten_at)
    step(-3.5)
    engine.retry("t")
    task = engine.wait("t")
    assert payments.refunds == ONCE
    assert task.blocked.reason == "outcome_unknown"
