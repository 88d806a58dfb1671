"""A verdict is about one attempt, and counts only if its author could have seen that attempt."""

import time

import pytest

from tests.support.outside import on_the_real_clock, shell
from tests.support.payments import REFUND, Payments, drop, pay_and_drop
from tests.support.rig import codes, data, turns
from tests.support.waiting import eventually
from workflow import DecisionRefused, NotApplied

ONCE = [("42", 500)]


@pytest.mark.parametrize("retried", [False, True], ids=["resume", "retry"])
def test_not_applied_does_not_count_for_an_attempt_that_started_without_a_reconciler(rig, retried):
    payments = Payments(pay_and_drop)
    rig.run([payments.tool()], REFUND, id="t")
    # It looks for a reference that the old code never sent.
    engine = rig.engine(payments.tool(reconciler=lambda ctx, order_id, cents: NotApplied()))
    if retried:
        engine.retry("t")
    engine.resume()
    assert payments.refunds == ONCE
    assert engine.get("t").blocked.reason == "outcome_unknown"


def test_applied_counts_for_an_attempt_that_started_without_a_reconciler(rig):
    payments = Payments(pay_and_drop)
    rig.run([payments.tool()], REFUND)
    [task] = rig.engine(payments.tool(reconciler=True)).resume()
    assert (data(task), payments.refunds) == ([{"found": 500}], ONCE)


def test_a_later_attempt_that_started_with_the_reconciler_can_be_ruled_out_by_it(rig):
    payments = Payments(drop, drop)
    operation = rig.run([payments.tool()], REFUND, id="t").blocked.operation_id
    engine = rig.engine(payments.tool(reconciler=True))
    assert engine.wait("t").status == "blocked"
    rig.clock.advance(100)
    engine.resolve(operation, not_applied=True)
    assert (codes(engine.wait("t")), len(payments.attempts), payments.refunds) == (["ok"], 3, ONCE)


def unknown_again(rig, payments):
    """An engine and an operation whose first attempt was rightly ruled out, and whose second is unknown."""
    engine = rig.engine(payments.tool())
    operation = engine.run("clerk", turns(REFUND), id="t").blocked.operation_id
    rig.clock.advance(100)
    engine.resolve(operation, not_applied=True)
    assert engine.wait("t").blocked.reason == "outcome_unknown"
    rig.clock.advance(100)
    return engine, operation


@pytest.mark.parametrize("attempt", [{}, {"attempt": 1}, {"attempt": 3}], ids=["unnamed", "stale", "not yet made"])
@pytest.mark.parametrize("verdict", ["not_applied", "failed"])
def test_a_second_verdict_that_does_not_name_the_unknown_attempt_is_refused(rig, verdict, attempt):
    payments = Payments(drop, pay_and_drop)
    engine, operation = unknown_again(rig, payments)
    with pytest.raises(DecisionRefused):
        engine.resolve(operation, **{verdict: True}, **attempt)
    assert (engine.wait("t").blocked.reason, payments.refunds) == ("outcome_unknown", ONCE)


def test_a_second_verdict_that_names_the_unknown_attempt_counts(rig):
    payments = Payments(drop, drop)
    engine, operation = unknown_again(rig, payments)
    engine.resolve(operation, not_applied=True, attempt=2)
    assert (codes(engine.wait("t")), payments.refunds) == (["ok"], ONCE)


def test_every_printed_resolve_command_names_the_attempt(rig):
    engine, _ = unknown_again(rig, Payments(drop, drop))
    assert "--attempt 2" in engine.get("t").blocked.command
    for command in ("workflow list", "workflow list --status blocked", "workflow show t"):
        printed = [line for line in shell(rig, command).output.splitlines() if "workflow resolve" in line]
        assert printed and all("--attempt 2" in line for line in printed), command


@pytest.mark.slow
@pytest.mark.parametrize("option", ["", "--attempt 1"])
def test_the_same_resolve_command_typed_again_does_not_pay_twice(rig, option):
    payments = Payments(drop, pay_and_drop)
    engine = on_the_real_clock(rig, payments.tool(timeout=1, settle=0))
    operation = engine.run("clerk", turns(REFUND), id="t").blocked.operation_id
    command = f"workflow resolve {operation} --not-applied {option}"
    for exit_code in (0, 2):
        eventually(lambda: engine.get("t").status == "blocked" and time.time() > payments.attempts[-1].deadline + 0.2)
        result = shell(rig, command)
        assert result.exit_code == exit_code, result.output
        engine.resume()
    assert payments.refunds == ONCE
