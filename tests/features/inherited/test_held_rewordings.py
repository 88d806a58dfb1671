"""Rewordings that must go to a person."""

import pytest

from tests.support.rig import turns
from workflow import ToolError, tool
from workflow.testing import call, say
from workflow.testing.crash import Crash

HELLO, RESPELLED = call("mail", to="ann", body="Hello"), call("mail", to="Ann", body="Hello")


def follow_up(rig, engine, id, follows, *replies):
    left = list(replies)
    rig.server.script = lambda turn: left.pop(0) if left else say("done")
    return engine.run("clerk", "Go on", id=id, follows=follows)


def test_a_call_for_a_mail_that_was_ruled_out_is_held_while_its_rewording_is_unknown(sqlite_rig):
    rig, sent = sqlite_rig, []

    @tool(scope="task")
    def mail(to: str, body: str) -> None:
        """Send a mail. The first request is lost, and the second one's reply."""
        if rig.outcomes().count("exception"):
            sent.append(to)
        if len(sent) < 2:
            raise ConnectionError

    engine = rig.engine(mail)
    first = engine.run("clerk", turns(HELLO), id="a").blocked.operation_id
    engine.cancel("a")
    assert follow_up(rig, engine, "b", "a", RESPELLED).blocked.reason == "lookalike"
    rig.clock.advance(100)
    engine.resolve(first, not_applied=True)
    assert engine.wait("b").blocked.reason == "outcome_unknown"
    engine.cancel("b")
    task = follow_up(rig, engine, "c", "b", HELLO)
    assert (sent, task.status) == (["Ann"], "blocked")


def test_a_respelled_key_that_reads_the_tasks_id_is_still_held_after_a_crash(sqlite_rig):
    rig, sent, refusals = sqlite_rig, [], [ToolError("BUSY", "Try again.")]

    @tool(key=lambda ctx, to, body: (ctx.task_id, to))
    def mail(to: str, body: str) -> None:
        """Send a mail. The first one's reply is lost, and the second is refused."""
        if sent and refusals:
            raise refusals.pop()
        sent.append(to)
        if len(sent) == 1:
            raise ConnectionError

    def die_once_the_second_call_is_planned(point):
        if rig.value("SELECT count(*) FROM workflow_steps WHERE task_id = 'b' AND kind = 'tool_planned'") == 2:
            raise Crash(point)

    engine = rig.engine(mail)
    engine.run("clerk", turns(HELLO), id="a")
    engine.cancel("a")
    assert follow_up(rig, engine, "b", "a", RESPELLED, RESPELLED).blocked.reason == "lookalike"
    engine.approve("b")  # the first call only
    with pytest.raises(Crash):
        rig.engine(mail, probe=die_once_the_second_call_is_planned).resume(["b"])
    task = rig.successor(mail).wait("b")
    assert (sent, task.status) == (["ann"], "blocked")


@pytest.mark.parametrize("exact_key", [False, True])
def test_a_key_function_that_only_logs_the_calls_id_makes_no_key_of_each_call(sqlite_rig, exact_key):
    rig, sent, logged = sqlite_rig, [], []

    def key(ctx, to, body):
        logged.append(ctx.call_id)
        return ctx.task_id, to

    @tool(key=key, exact_key=exact_key)
    def mail(to: str, body: str) -> None:
        """Send a mail. The first one's reply is lost."""
        sent.append(to)
        if len(sent) == 1:
            raise ConnectionError

    engine = rig.engine(mail)
    first = engine.run("clerk", turns(HELLO), id="a").blocked.operation_id
    engine.cancel("a")
    task = follow_up(rig, engine, "b", "a", call("mail", to="ann", body="Hi"), HELLO, HELLO)
    assert (sent, task.blocked.reason, task.blocked.operation_id) == (["ann"], "outcome_unknown", first)
    engine.resolve(first, applied="sent")
    assert (engine.wait("b").status, sent) == ("completed", ["ann"])
