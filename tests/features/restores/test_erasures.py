"""What was erased since a backup must not come back with it."""

import pytest

from tests.features.restores.test_recover import session
from tests.support.backups import refund, refunding
from tests.support.log import Log
from tests.support.payments import drop
from tests.support.rig import codes, turns
from workflow import Engine, Operator, Task, tool
from workflow.testing import say


def test_erasures_are_made_again_under_their_first_names(copying, payments):
    rig, copy = copying
    with session(rig, payments.tool()) as engine:
        refund(engine, "kept")
        refund(engine, "private-1", id="ended", context={"user": "private-u"})
        engine.submit("clerk", refunding("private-2"), id="queued")
    restored = copy()
    with session(rig, payments.tool()) as engine:
        engine.resume()
        refund(engine, "private-3", id="later")
        engine.erase("ended", "queued", "later", by="ada", reason="Request 12")

    log = Log(restored)
    assert "2 erasures" in log.output("recover", "--from-log", rig.url, "--dry-run")
    assert "private" in log.everything_stored()
    assert "2 erasures" in log.output("recover", "--from-log", rig.url)
    assert "private" not in log.everything_stored()
    signed = log.query("SELECT actor, reason FROM workflow_audit_decisions WHERE action = 'erase'")
    assert signed == [("ada", "Request 12")] * 3
    with session(rig, payments.tool(), restored) as engine:
        assert engine.recover(from_log=rig.url, nothing_lost=True).erasures == 0
        assert (engine.resume(), engine.get("ticket-kept").input) == ([], refunding("kept"))
        assert [codes(refund(engine, f"private-{n}")) for n in (1, 2, 3)] == [["replayed"]] * 3
        assert (len(payments.refunds), engine.verify()) == (4, [])


@pytest.mark.slow
def test_copies_follow_ups_and_pruned_tasks_go_as_they_did(copying, payments):
    rig, copy = copying
    with session(rig, payments.tool()) as engine:
        refund(engine, "old", tenant="old")
        refund(engine, "1", context={"user": "u1"}), refund(engine, "1", id="copy-1")
        refund(engine, "2"), refund(engine, "2", id="copy-2")
        rig.clock.advance(1)
        engine.run("clerk", "[]", id="follow-up", follows="ticket-2")
    restored = copy()
    with session(rig, payments.tool()) as engine:
        engine.erase(where={"context.user": "u1"})
        engine.erase("ticket-2", "follow-up", reason="another")
        engine.prune(older_than=0, tenant="old")
        expected = [engine.get(id).calls[0].envelope for id in ("copy-1", "copy-2")]
    with session(rig, payments.tool(), restored) as engine:
        taken = engine.recover(from_log=rig.url, nothing_lost=True)
        assert (taken.erasures, taken.not_erased, engine.verify()) == (4, [], [])
        assert [engine.get(id).calls[0].envelope for id in ("copy-1", "copy-2")] == expected
        assert ["erased" in str(each) for each in expected] == [True, True]
        assert engine.get("ticket-old").input is None


@pytest.mark.slow
def test_a_task_that_cannot_be_erased_yet_is_named(copying, payments):
    rig, copy = copying
    payments.cues += [drop]
    with session(rig, payments.tool()) as engine:
        operation = refund(engine, "1").blocked.operation_id
    restored = copy()
    with session(rig, payments.tool()) as engine:
        engine.cancel("ticket-1")
        rig.clock.advance(71)
        engine.resolve(operation, not_applied=True)
        engine.erase("ticket-1")
    with session(rig, payments.tool(), restored) as engine:
        engine.recover(nothing_lost=True)
        engine.resolve(operation, not_applied=True)
        payments.cues += [drop]
        assert engine.wait("ticket-1").blocked.attempt == 2
    said = Log(restored).workflow("recover", "--from-log", rig.url, exits=1).stderr
    assert f"workflow resolve {operation}" in said and "workflow erase ticket-1" in said


@pytest.mark.parametrize("has_gone_on", [False, True])
def test_an_erasure_in_the_restored_log_holds_for_what_is_copied(copying, payments, has_gone_on):
    rig, copy = copying
    with session(rig, payments.tool()) as engine:
        (engine.submit if has_gone_on else engine.run)("clerk", refunding("private"), id="first")
    restored = copy()
    with session(rig, payments.tool()) as engine:
        engine.resume()
    with Operator(restored) as operator:
        if has_gone_on:
            operator.cancel("first")
        operator.erase("first")
        for _ in range(2):
            assert operator.recover(from_log=rig.url).not_erased == []
        operator.recover(nothing_lost=True)
    assert "private" not in Log(restored).everything_stored()
    with session(rig, payments.tool(), restored) as engine:
        assert (codes(refund(engine, "private")), len(payments.refunds), engine.verify()) == (["replayed"], 1, [])


@pytest.mark.slow
def test_no_other_system_is_told_that_an_erased_task_was_cancelled(copying):
    (rig, copy), told = copying, []

    @tool(scope="call")
    def tell(task: Task) -> None:
        """Tell another system."""
        told.append(task.status)

    agent = rig.agent(on_finished=tell)
    with Engine([agent], rig.url, clock=rig.clock) as engine:
        engine.submit("clerk", turns(say("private")), id="t")
    restored = copy()
    with Engine([agent], rig.url, clock=rig.clock) as engine:
        engine.resume()
        engine.erase("t")
    with Engine([agent], restored, clock=rig.clock) as engine:
        assert engine.recover(from_log=rig.url, nothing_lost=True).not_erased == []
        engine.resume()
        assert (told, "private" in Log(restored).everything_stored(), engine.verify()) == (["completed"], False, [])
