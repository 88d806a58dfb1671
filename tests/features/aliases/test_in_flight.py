"""Tasks, workers and recoveries that a change of key finds under way."""

import json
from contextlib import contextmanager, suppress

import pytest

from tests.features.aliases.keys import BOTH, accepted, lowered, refund, told
from tests.support.backups import sqlite_backup
from tests.support.bookings import Seats, release, reserve
from tests.support.payments import Payments, decline, drop, pay_after, pay_and_drop
from tests.support.rig import codes, turns
from workflow import DecisionRefused, DefinitionError, Engine, Operator, tool
from workflow.testing import say
from workflow.testing.crash import Crash

pytestmark = pytest.mark.slow

ONCE = [("42", 500)]


@pytest.mark.parametrize("applied", [True, False])
def test_a_call_waits_for_a_carried_operation_that_is_unknown(sqlite_rig, applied):
    rig = sqlite_rig
    payments = Payments(pay_and_drop if applied else drop)
    unknown = rig.run([payments.tool()], refund(), id="first").blocked.operation_id
    engine = accepted(rig, payments.tool(key=BOTH))
    assert engine.run("clerk", turns(refund()), id="second").waiting.reason == "operation"
    rig.clock.advance(100)
    engine.resolve(unknown, **{"applied" if applied else "not_applied": True})
    assert sorted(codes(engine.wait(id))[0] for id in ("first", "second")) == ["ok", "replayed"]
    assert (payments.refunds, engine.verify()) == (ONCE, [])


def test_a_call_that_awaited_approval_takes_the_new_key(sqlite_rig):
    rig = sqlite_rig
    payments = Payments(decline)
    rig.run([payments.tool()], refund())
    rig.run([payments.tool(approval=True)], refund(cents=300), id="t")
    engine = accepted(rig, payments.tool(key=BOTH))
    assert codes(engine.wait(engine.approve("t").id)) == ["ok"]
    assert (told(engine, refund(cents=300), refund()), len(payments.refunds)) == (["replayed", "ok"], 2)


def test_a_call_does_not_retry_an_operation_that_was_carried_under_another_calls_arguments(sqlite_rig):
    rig, payments = sqlite_rig, Payments(drop, decline)
    old = rig.engine(payments.tool())
    unknown = old.run("clerk", turns(refund(cents=300)), id="t").blocked.operation_id
    rig.clock.advance(100)
    old.resolve(unknown, not_applied=True)
    told(old, refund(), id="other")
    assert codes(old.wait(old.approve("other").id)) == ["DECLINED"]
    engine = accepted(rig, payments.tool(key=BOTH))
    assert codes(engine.wait("t")) == ["TOOL_EXECUTION_FAILED"]
    assert (told(engine, refund(cents=300)), payments.refunds) == (["ok"], [("42", 300)])


@pytest.mark.parametrize(("cents", "reason"), [(500, "outcome_unknown"), (300, "lookalike")])
def test_a_follow_up_does_not_repeat_what_was_left_unknown_under_the_old_key(sqlite_rig, cents, reason):
    rig, payments = sqlite_rig, Payments(pay_and_drop)
    rig.run([payments.tool(scope="task")], refund(), id="first")
    engine = accepted(rig, payments.tool(key=lowered, scope="task"))
    engine.cancel("first")
    replies = [refund(cents=cents), say("done")]
    rig.server.script = lambda turn: replies.pop(0)
    assert (engine.run("clerk", "Go on", follows="first").blocked.reason, payments.refunds) == (reason, ONCE)


def test_an_attempt_that_an_old_worker_is_running_is_carried(rig):
    payments = Payments(pay_after(latch := rig.latch()))
    running = rig.run_until(latch, rig.engine(payments.tool()), refund())
    engine = accepted(rig, payments.tool(key=BOTH))
    latch.open()
    assert (codes(running.result()), told(engine, refund()), payments.refunds) == (["ok"], ["replayed"], ONCE)


def test_an_old_worker_does_not_start_a_call_that_it_planned_before_the_change(rig, payments):
    latch = rig.latch()
    running = rig.run_until(latch, rig.engine(payments.tool(authorize=lambda ctx, **_: not latch.hold())), refund())
    engine = accepted(rig, payments.tool(key=BOTH))
    assert told(engine, refund()) == ["ok"]
    latch.open()
    with pytest.raises(DefinitionError, match="accepted after this process started"):
        running.result()
    assert (codes(engine.wait("held")), payments.refunds) == (["replayed"], ONCE)


def test_a_change_binds_every_agent_that_has_the_tool_or_comes_to_have_it(sqlite_rig, payments):
    rig = sqlite_rig

    def sales(name="sales", **options):
        return rig.open(rig.agent(payments.tool(**options), name=name))

    rig.run([payments.tool()])
    told(old := sales(), refund(), agent="sales")
    assert "also for sales" in rig.engine(payments.tool(key=BOTH)).accept("clerk")[0]
    for engine in old, sales():
        with pytest.raises(DefinitionError, match="refund"):
            told(engine, refund("43"), agent="sales")
    for name in "sales", "newcomer":
        assert told(sales(name, key=BOTH), refund(), agent=name) == ["replayed"]
    assert payments.refunds == ONCE


def test_an_accept_that_is_killed_at_any_commit_lets_nothing_repeat(sqlite_rig, payments):
    rig = sqlite_rig
    calls = [refund("1"), refund("2")]
    rig.run([payments.tool()], *calls)
    for point in range(2, 100, 2):
        left = [point]

        def die(_, left=left):
            left[0] -= 1
            if left[0] <= 0:
                raise Crash

        with suppress(Crash), Engine([rig.agent(payments.tool(key=BOTH))], rig.url, probe=die) as doomed:
            doomed.accept("clerk")
        for key in BOTH, "order_id":
            with suppress(DefinitionError), Engine([rig.agent(payments.tool(key=key))], rig.url) as engine:
                assert told(engine, *calls) == ["replayed"] * 2
        for key in (BOTH, "order_id") if point % 4 else ["order_id"]:  # it is accepted again, or reverted
            with Engine([rig.agent(payments.tool(key=key))], rig.url) as engine:
                engine.accept("clerk")
                assert told(engine, *calls) == ["replayed"] * 2
        if left[0] > 0:
            break
    assert (point > 6, len(payments.refunds)) == (True, 2)


def test_of_two_accepts_at_once_the_later_one_counts(rig, payments):
    def slowly(ctx, order_id, cents):
        latch.hold()
        return order_id, cents

    latch = rig.latch()
    rig.run([payments.tool()], refund())
    first = rig.meanwhile(rig.engine(payments.tool(key=slowly)).accept, "clerk", forget=True)
    latch.wait()
    with pytest.raises(DefinitionError, match="has not finished"):
        rig.run([payments.tool()])
    engine = accepted(rig, payments.tool(key=BOTH))
    latch.open()
    with pytest.raises(DecisionRefused, match="Another accept"):
        first.result()
    assert told(engine, refund()) == ["replayed"]


def test_a_recovery_from_the_damaged_log_brings_back_a_later_change(sqlite_rig, payments, tmp_path):
    rig, restored = sqlite_rig, f"sqlite:///{tmp_path}/restored.db"
    rig.run([payments.tool()], refund("1"))
    sqlite_backup(rig.url.removeprefix("sqlite:///"), tmp_path / "restored.db")
    rig.run([payments.tool()], refund("2"))
    told(accepted(rig, payments.tool(key=BOTH)), refund("3"))
    with Operator(restored) as operator:
        operator.recover(from_log=rig.url)
        operator.recover(nothing_lost=True)
    with Engine([rig.agent(payments.tool(key=BOTH))], restored) as engine:
        assert told(engine, *map(refund, "123")) == ["replayed"] * 3


@contextmanager
def put_back_by_id(rig, folder, old, kept, lost, today):
    """An engine with the tools `today`, on a log that knows the `lost` calls only by their operations' ids."""
    restored, found = f"sqlite:///{folder}/restored.db", folder / "found.jsonl"
    rig.run(old, *kept)
    sqlite_backup(rig.url.removeprefix("sqlite:///"), folder / "restored.db")
    rows = [{"operation_id": each.operation_id, "result": {}} for each in rig.run(old, *lost).calls]
    found.write_text("\n".join(map(json.dumps, rows)))
    with Operator(restored) as operator:
        operator.recover(from_file=found, nothing_lost=True)
    with Engine([rig.agent(*old)], restored, clock=rig.clock) as engine:
        assert told(engine, lost[-1]) == ["replayed"]
    with Engine([rig.agent(*today)], restored, clock=rig.clock) as engine:
        yield engine


def test_what_was_put_back_by_its_id_alone_is_known_by_its_old_key(sqlite_rig, payments, tmp_path):
    credit = tool(payments.tool().function, name="credit", key="order_id")
    old, today = [payments.tool(), credit], [payments.tool(key=BOTH), credit]
    with put_back_by_id(sqlite_rig, tmp_path, old, [], [refund(), refund("7", name="credit")], today) as engine:
        engine.accept("clerk")
        assert (told(engine, refund(), id="again"), told(engine, refund("7"))) == (["repeat"], ["ok"])
        engine.deny("again")
        engine.resume()
        assert (codes(engine.get("again")), engine.verify()) == (["replayed"], [])
    assert payments.refunds == [("42", 500), ("7", 500), ("7", 500)]


def test_a_later_generation_that_was_put_back_by_its_id_is_known_too(sqlite_rig, tmp_path):
    seats = Seats()
    today = tool(seats.reserve.function, key=("trip", "seat"))
    old = [seats.reserve, seats.release]
    with put_back_by_id(sqlite_rig, tmp_path, old, [reserve(), release()], [reserve()], [today]) as engine:
        engine.accept("clerk")
        assert (told(engine, reserve()), seats.held) == (["repeat"], ["a"])


@pytest.mark.parametrize("change", ["key function", "rename", "drop"])
def test_what_was_put_back_by_its_id_is_given_up_only_with_forget(sqlite_rig, payments, tmp_path, change):
    today = {
        "key function": [payments.tool(key=lambda ctx, order_id, cents: order_id)],
        "rename": [payments.tool(key=lowered, name="pay_back")],
        "drop": [],
    }
    with put_back_by_id(sqlite_rig, tmp_path, [payments.tool(key=lowered)], [], [refund()], today[change]) as engine:
        with pytest.raises(DefinitionError, match="is refused"):
            told(engine)
        with pytest.raises(DecisionRefused, match="1 cannot be carried over"):
            engine.accept("clerk")
        assert engine.accept("clerk", forget=True)
        assert told(engine) == []
