"""Rewordings that must go to a person. The walks in tests/exhaustive/inheriting.py found both."""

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


@pytest.mark.xfail(reason="A call that is bound to one inherited operation is not compared with others", strict=True)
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


@pytest.mark.xfail(reason="A resumed call that keeps its operation has lost `Binding.other_keys`", strict=True)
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
