"""A process that is short of threads."""

import asyncio
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.outside import on_the_real_clock
from tests.support.payments import Payments, pay_after
from tests.support.rig import PATIENCE, codes, model, turns
from tests.support.waiting import eventually
from workflow import AsyncEngine, tool
from workflow.testing import call


@pytest.mark.parametrize("runner", ["resume", "work"])
def test_writes_wait_while_no_thread_can_be_started(rig, monkeypatch, runner):
    def start(thread):
        # The model's server shares this process, but stands for another machine.
        if not short.is_set() or any("testing/server" in frame.filename for frame in traceback.extract_stack()):
            return really_start(thread)
        refused.append(thread)
        raise RuntimeError("can't start new thread")

    def run():
        short.set()
        engine.resume(concurrency=count) if runner == "resume" else engine.work(concurrency=count, until_idle=True)

    latch, short, refused, really_start = rig.latch(), threading.Event(), [], threading.Thread.start
    count = threading.active_count() + 16  # more than the idle threads that earlier tests left can serve
    payments = Payments(*[pay_after(latch)] * count)
    engine = on_the_real_clock(rig, payments.tool())
    engine.run("clerk", turns())
    orders = [f"order-{number}" for number in range(count)]
    ids = [engine.submit("clerk", turns(call("refund", order_id=order, cents=500))).id for order in orders]
    monkeypatch.setattr(threading.Thread, "start", start)
    running = rig.meanwhile(run)
    eventually(lambda: len(refused) >= 3 or running.done())
    short.clear()
    latch.open()
    running.result(PATIENCE)
    assert engine.unknown_operations() == {}
    assert [codes(task) for task in engine.get_many(ids)] == [["ok"]] * count
    assert sorted(payments.refunds) == sorted((order, 500) for order in orders)


@pytest.mark.parametrize(
    ("ask", "status"),
    [
        (lambda engine: engine.cancel("idle"), "cancelled"),
        (lambda engine: engine.get("idle"), "queued"),
    ],
    ids=["cancel", "get"],
)
def test_the_engine_answers_while_tools_hold_every_thread_of_the_default_executor(rig, ask, status):
    latch, held = rig.latch(), asyncio.Semaphore(0)

    @tool(effect="read")
    async def look(number: int) -> None:
        holding = asyncio.ensure_future(asyncio.to_thread(latch.hold))
        held.release()
        await holding

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(6))
        async with model().client() as client, AsyncEngine([rig.agent(look, client=client)], rig.url) as engine:
            await engine.submit("clerk", turns(), id="idle")
            running = asyncio.create_task(engine.run("clerk", turns([call("look", number=n) for n in range(6)])))
            try:
                for _ in range(6):
                    await asyncio.wait_for(held.acquire(), PATIENCE)
                assert (await asyncio.wait_for(ask(engine), PATIENCE / 6)).status == status
            finally:
                latch.open()
                await running

    asyncio.run(main())
