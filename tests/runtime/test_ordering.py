"""The order of calls within a turn."""

import asyncio
from threading import Barrier

from tests.support.payments import REFUND, Payments, pay_and_drop
from tests.support.rig import PATIENCE, codes, data
from workflow import ToolContext, tool
from workflow.loop.decide import MAX_RUNNING_CALLS
from workflow.testing import call


def test_reads_run_together_and_a_side_effect_runs_alone_in_the_models_order(rig):
    both = Barrier(2, timeout=PATIENCE)

    @tool(effect="read")
    def read(name: str) -> str:
        both.wait()
        return name

    @tool(scope="call")
    async def write(name: str) -> str:
        return name

    reply = [call("read" if name in "abef" else "write", name=name) for name in "abcdef"]
    assert data(rig.run([read, write], reply)) == list("abcdef")
    moves = rig.query("SELECT name, kind FROM workflow_audit_steps WHERE kind LIKE 'tool_%ed' ORDER BY seq")
    reads = [("read", "tool_started")] * 2 + [("read", "tool_finished")] * 2
    write_alone = [("write", "tool_started"), ("write", "tool_finished")]
    assert [move for move in moves if move.kind != "tool_planned"] == reads + write_alone * 2 + reads


def test_a_side_effect_waits_for_the_retries_of_the_read_before_it(rig):
    payments = Payments()

    @tool(effect="read")
    def balance(ctx: ToolContext) -> int:
        return len(payments.refunds) // (ctx.attempt - 1)

    assert data(rig.run([balance, payments.tool()], [call("balance"), REFUND, call("balance")]))[::2] == [0, 1]


def test_nothing_after_an_unknown_side_effect_runs(rig):
    @tool(effect="read")
    def balance() -> int:
        return 0

    reply = [REFUND, call("balance"), call("refund", order_id="43", cents=1)]
    task = rig.run([balance, Payments(pay_and_drop).tool()], reply)
    assert (codes(task), rig.outcomes()) == ([None] * 3, ["exception"])


def test_one_turn_runs_a_bounded_number_of_reads_at_once(rig):
    running, most = set(), []

    @tool(effect="read")
    async def read(ctx: ToolContext) -> None:
        running.add(ctx.call_id)
        most.append(len(running))
        await asyncio.sleep(0)
        running.remove(ctx.call_id)

    assert codes(rig.run([read], [call("read")] * (MAX_RUNNING_CALLS + 5))) == ["ok"] * (MAX_RUNNING_CALLS + 5)
    assert max(most) == MAX_RUNNING_CALLS
