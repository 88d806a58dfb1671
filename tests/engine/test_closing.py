"""An engine or a ledger whose caller is cancelled, or whose event loop ends before it is closed."""

import asyncio
import threading
from contextlib import suppress

import anyio
import pytest

from tests.support.payments import REFUND, Payments, pay_after
from tests.support.rig import LEASE, PATIENCE, turns
from workflow import AsyncEngine, AsyncLedger, Blocked, InputError, tool

ORDER = {"order_id": "42", "cents": 500}


class Face:
    """An `AsyncEngine` or an `AsyncLedger`, with one way to ask either for a refund."""

    def __init__(self, kind, rig, refund):
        self._threads_before, options = set(threading.enumerate()), {"clock": rig.clock, "lease": LEASE}
        if kind == "engine":
            self.opened = AsyncEngine([rig.agent(refund, client=rig.client())], rig.url, **options)
            self.refund = lambda: self.opened.run("clerk", turns(REFUND), id="t")
        else:
            self.opened = AsyncLedger([refund], rig.url, **options)
            self.refund = lambda: self.opened.call(refund, ORDER, id="t")

    @property
    def threads(self):
        """Those that it has started, and that live only while it is open."""
        names = ("workflow-writer", "workflow-presence", "workflow-loop-monitor")
        return [each for each in set(threading.enumerate()) - self._threads_before if each.name in names]

    def wait_until_closed(self):
        for thread in self.threads:
            thread.join(PATIENCE)
        assert self.threads == []


@pytest.fixture(params=["engine", "ledger"])
def kind(request):
    return request.param


@pytest.fixture(params=["asyncio.run", "loop.close"])
def run(request):
    """Runs a coroutine on a new loop, and ends that loop. `loop.close` cancels none of the tasks that are left."""
    left = []

    def run_and_close(coroutine):
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)  # it would report each task that is left
        loop.run_until_complete(coroutine)
        left.extend(asyncio.all_tasks(loop))
        loop.close()

    yield asyncio.run if request.param == "asyncio.run" else run_and_close
    for task in left:  # or the collector would, during another test
        with suppress(RuntimeError, ValueError):
            task.get_coro().close()


async def begin(face, has_begun):
    calling = asyncio.create_task(face.refund())
    while not (has_begun.is_set() or calling.done()):
        await asyncio.sleep(0.005)


def test_a_cancelled_scope_records_the_result_and_closes(rig, kind):
    scopes, refunds = [], []

    @tool(key="order_id")
    async def refund(order_id: str, cents: int) -> None:
        scopes[0].cancel()
        await asyncio.sleep(0.1)
        refunds.append(order_id)

    async def main():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            async with face.opened:
                await face.refund()
        return scope.cancelled_caught, face.threads

    face = Face(kind, rig, refund)
    assert asyncio.run(main()) == (True, [])
    assert (refunds, rig.operations()) == (["42"], [("succeeded", 1, "tool")])


def test_closing_goes_on_when_its_caller_is_cancelled(sqlite_rig, kind):
    latch = sqlite_rig.latch()
    face = Face(kind, sqlite_rig, Payments(pay_after(latch)).tool())

    async def main():
        await begin(face, latch.reached)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(face.opened.close(), 0.01)
        latch.open()
        await asyncio.to_thread(face.wait_until_closed)

    asyncio.run(main())
    assert sqlite_rig.operations() == [("succeeded", 1, "tool")]


def test_a_def_tool_outlives_its_loop_and_then_the_task_and_the_lease_are_given_up(rig, kind, run):
    latch = rig.latch()
    refund = (payments := Payments(pay_after(latch))).tool()
    face = Face(kind, rig, refund)
    run(begin(face, latch.reached))

    assert (face.opened.operator.stats().live_workers, rig.operations()) == (1, [("started", 1, None)])
    latch.open()
    face.wait_until_closed()
    assert (face.opened.operator.get("t").status, face.opened.operator.stats().live_workers) == ("queued", 0)
    asyncio.run(face.opened.close())
    with pytest.raises(InputError, match="closed"):
        face.opened.operator.get("t")

    async def again():
        async with (face := Face(kind, rig, refund)).opened:
            await face.refund()
            return face.opened.operator.get("t").status, face.opened.operator.verify()

    assert asyncio.run(again()) == ("completed", [])
    assert (len(payments.refunds), rig.operations()) == (1, [("succeeded", 1, "late")])


def test_a_call_on_a_new_loop_waits_for_the_tool_of_the_old_one(rig):
    latch = rig.latch()
    refund = (payments := Payments(pay_after(latch))).tool()
    asyncio.run(begin(first := Face("ledger", rig, refund), latch.reached))

    async def again():
        async with (face := Face("ledger", rig, refund)).opened:
            asyncio.get_running_loop().call_later(0.5, latch.open)
            return await face.refund()

    assert (asyncio.run(again()), len(payments.refunds)) == ({"refunded": 500}, 1)
    asyncio.run(first.opened.close())


def test_an_async_tool_that_ends_with_its_loop_is_unknown(sqlite_rig, run):
    entered, attempts = threading.Event(), []

    @tool(key="order_id")
    async def refund(order_id: str, cents: int) -> None:
        attempts.append(order_id)
        entered.set()
        await asyncio.Event().wait()

    run(begin(face := Face("ledger", sqlite_rig, refund), entered))
    asyncio.run(face.opened.close())
    assert face.threads == []

    async def again():
        async with (face := Face("ledger", sqlite_rig, refund)).opened:
            await face.refund()

    with pytest.raises(Blocked) as held:
        asyncio.run(again())
    assert (held.value.reason, attempts) == ("outcome_unknown", ["42"])


def test_calls_that_wait_behind_an_equal_one_are_told_that_the_ledger_closed(sqlite_rig):
    async def close_during_equal_calls():
        entered, closing = asyncio.Event(), asyncio.Event()

        @tool(key="order_id")
        async def refund(order_id: str, cents: int) -> str:
            """Refund an order."""
            entered.set()
            await closing.wait()
            return "paid"

        async with AsyncLedger([refund], sqlite_rig.url) as ledger:
            calls = [asyncio.create_task(ledger.call(refund, ORDER)) for _ in range(8)]
            await entered.wait()
            asyncio.get_running_loop().call_soon(closing.set)
        return await asyncio.gather(*calls, return_exceptions=True)

    first, *others = asyncio.run(close_during_equal_calls())
    assert (first, {(type(each), each.reason) for each in others}) == ("paid", {(Blocked, "stopped")})
