"""`on_blocked` and `on_finished`."""

import pytest

from tests.support.bookings import SIGN, Signatures, give_up, started
from tests.support.rig import turns
from workflow import Agent, Applied, DefinitionError, Operator, Task, ToolContext, ToolError, tool
from workflow.testing import call


class Channel:
    def __init__(self, *errors):
        self.posts, errors = [], list(errors)

        @tool
        def post(ctx: ToolContext, task: Task) -> None:
            if errors and isinstance(errors[0], ToolError):
                raise errors.pop(0)
            self.posts.append((task.id, task.status, task.blocked.arguments if task.blocked else task.answer))
            if errors:
                raise errors.pop(0)

        self.post = post


def test_each_block_and_each_end_is_posted_once(rig):
    channel = Channel()
    sign = Signatures().tool("signed", approval=True)
    engine = rig.open(rig.agent(sign, on_blocked=channel.post, on_finished=channel.post))
    engine.run("clerk", turns(SIGN, call("sign", order_id="43")), id="t")
    for _ in range(2):
        engine.resume()
        engine.approve("t")
        engine.wait("t")
    engine.wait("t")
    blocks = [("t", "blocked", {"order_id": order}) for order in ("42", "43")]
    assert (channel.posts, engine.verify()) == ([*blocks, ("t", "completed", "done")], [])
    assert "post" not in str(rig.requests[0]["tools"])


def test_a_failure_and_a_cancellation_with_no_app_are_posted(sqlite_rig):
    channel, rig = Channel(), sqlite_rig
    engine = rig.open(rig.agent(give_up, on_finished=channel.post))
    engine.run("clerk", turns(call("give_up")), id="failed")
    engine.submit("clerk", turns(), id="cancelled")
    with Operator(rig.url) as operator:
        operator.cancel("cancelled")
    engine.work(until_idle=True)
    assert channel.posts == [("failed", "failed", None), ("cancelled", "cancelled", None)]


def test_a_notice_that_fails_changes_no_task_and_can_be_retried(sqlite_rig):
    channel = Channel(ToolError("DOWN", "The hook is down."))
    engine = sqlite_rig.open(sqlite_rig.agent(on_finished=channel.post))
    task = engine.run("clerk", turns(), id="t")
    (notice,) = started(engine, "notice")
    assert (task.status, task.tool_errors, notice.error.code, channel.posts) == ("completed", [], "TOOL_FAILED", [])
    engine.retry(notice.id)
    assert (engine.wait(notice.id).status, len(channel.posts), engine.verify()) == ("completed", 1, [])


def test_a_notice_that_is_cut_off_is_not_sent_again_and_gives_no_notice_of_itself(sqlite_rig):
    channel = Channel(ConnectionError())
    agent = sqlite_rig.agent(on_finished=channel.post, on_blocked=channel.post)
    engine = sqlite_rig.open(agent)
    engine.run("clerk", turns(), id="t")
    assert [task.blocked.reason for task in started(engine, "notice")] == ["outcome_unknown"]
    channel.post.reconciler(lambda ctx, task: Applied(task.id))
    (notice,) = sqlite_rig.open(agent).resume()
    assert (notice.calls[0].envelope["data"], len(channel.posts)) == ("t", 1)


def test_a_childs_approval_reaches_its_parents_channel(sqlite_rig):
    channel, rig = Channel(), sqlite_rig
    helper = rig.agent(Signatures().tool(approval=True), name="helper")
    engine = rig.open(rig.agent(helper.as_tool(), on_blocked=channel.post))
    engine.run("clerk", turns(call("helper", input=turns(SIGN))))
    assert channel.posts == [(started(engine, "child")[0].id, "blocked", {"order_id": "42"})]


def test_a_hook_is_a_tool_that_takes_only_the_task():
    def both(task: Task, channel: str) -> None: ...

    for wrong, why in [
        (lambda: Agent("a", on_finished=print), "not a tool that takes the task"),
        (lambda: Agent("a", tools=[Channel().post]), "Give it as on_blocked"),
        (lambda: tool(both), "Remove its other parameters"),
    ]:
        with pytest.raises(DefinitionError, match=why):
            wrong()
