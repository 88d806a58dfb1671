"""An agent's lifespan, and what an engine holds from opening to closing."""

import asyncio
import os
import sys
import tempfile
import threading
from contextlib import asynccontextmanager, contextmanager

import pytest

from tests.support.payments import REFUND, Payments, pay_after
from tests.support.rig import PATIENCE, Rig, codes, data, turns
from tests.support.sql import column
from tests.support.waiting import eventually
from workflow import AsyncEngine, DefinitionError, InputError, ToolContext, tool
from workflow.testing import call


@pytest.fixture
def rig(sqlite_rig):
    return sqlite_rig


@tool(effect="read")
def pool_size(ctx: ToolContext) -> int:
    return len(ctx.deps)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_lifespan_is_entered_once_gives_deps_and_is_left_on_close(rig, is_async):
    events = []

    @contextmanager
    def blocking():
        events.append("enter")
        yield "sk-secret"
        events.append("leave")

    @asynccontextmanager
    async def awaiting():
        with blocking() as deps:
            yield deps

    engine = rig.open(rig.agent(pool_size, lifespan=awaiting if is_async else blocking))
    running = [rig.meanwhile(engine.run, "clerk", turns(call("pool_size"))) for _ in range(3)]
    assert ([data(each.result(PATIENCE)) for each in running], events) == ([[9]] * 3, ["enter"])
    engine.close()
    assert events == ["enter", "leave"]
    assert "sk-secret" not in repr(rig.query("SELECT * FROM workflow_steps"))


def test_a_lifespan_that_fails_costs_no_task_and_is_tried_again(rig):
    pools = []

    @contextmanager
    def lifespan():
        yield pools[0]

    engine = rig.open(rig.agent(pool_size, lifespan=lifespan))
    engine.submit("clerk", turns(call("pool_size")))
    with pytest.raises(DefinitionError, match="lifespan of agent clerk failed: IndexError"):
        engine.resume()
    assert (engine.counts(), rig.requests) == ({"queued": 1}, [])
    pools.append("ab")
    assert data(engine.resume()[0]) == [2]


def test_a_lifespan_that_exits_is_refused_like_one_that_raises(rig):
    @contextmanager
    def lifespan():
        yield sys.exit("Set PAYMENTS_KEY")

    async def main():
        async with AsyncEngine([rig.agent(lifespan=lifespan)], rig.url) as engine:
            await engine.run("clerk", turns())

    with pytest.raises(DefinitionError, match="Set PAYMENTS_KEY"):
        asyncio.run(main())


def test_a_lifespan_is_left_only_after_the_running_tools_are_recorded(rig):
    latch, at_exit = rig.latch(), []

    @contextmanager
    def lifespan():
        yield
        at_exit.extend(rig.operations())

    engine = rig.open(rig.agent(Payments(pay_after(latch)).tool(), lifespan=lifespan))
    rig.run_until(latch, engine, REFUND)
    closing = rig.meanwhile(engine.close)
    latch.open()
    closing.result(PATIENCE)
    assert at_exit == [("succeeded", 1, "tool")]


def test_cancelling_run_lets_its_tool_finish_and_starts_no_other(database):
    async def main():
        async with rig.server.client() as client:
            async with AsyncEngine([rig.agent(payments.tool(), client=client)], database) as engine:
                reply = [REFUND, call("refund", order_id="43", cents=1)]
                running = asyncio.create_task(engine.run("clerk", turns(reply), id="t"))
                await asyncio.to_thread(latch.wait)
                running.cancel()
                await asyncio.wait([running])
                latch.open()
            assert running.cancelled()

    with Rig(database) as rig:
        latch = rig.latch()
        payments = Payments(pay_after(latch))
        asyncio.run(main())
        engine = rig.engine(payments.tool())
        assert (engine.get("t").status, codes(engine.get("t"))) == ("queued", ["ok", None])
        rig.clock.advance(PATIENCE * 10)
        assert (codes(engine.wait("t")), payments.refunds) == (["ok", "ok"], [("42", 500), ("43", 1)])


def test_the_blocking_engine_works_inside_a_running_loop(rig):
    async def notebook():
        return rig.run([Payments().tool()], REFUND)

    assert codes(asyncio.run(notebook())) == ["ok"]


def test_the_blocking_engine_called_from_an_async_tool_is_refused_instead_of_hanging(rig):
    @tool(effect="read")
    async def delegate() -> str:
        try:
            engine.run("clerk", turns())
        except (InputError, RuntimeError):
            return "refused"
        return "ran"

    engine = rig.engine(delegate)
    assert data(engine.run("clerk", turns(call("delegate")))) == ["refused"]


def test_threads_that_run_the_same_id_get_the_same_task(database):
    with Rig(database) as rig:
        payments = Payments()
        engine = rig.engine(payments.tool(key=None, scope="call"))
        running = [rig.meanwhile(engine.run, "clerk", turns(REFUND), id=f"t{number % 2}") for number in range(10)]
        assert [each.result(PATIENCE).answer for each in running] == ["done"] * 10
        assert (len(payments.refunds), len(rig.requests)) == (2, 4)


def test_a_closed_engine_leaves_no_thread_connection_lease_or_lock(database, tmp_path, monkeypatch):
    @tool(effect="transactional", scope="call")
    def note() -> None:
        pass

    def threads():
        return {
            each
            for each in threading.enumerate()
            if each.name.startswith(("workflow-writer", "workflow-reader", "workflow-presence"))
        }

    def connections():
        if database.startswith("sqlite"):
            # The last connection to close removes the write-ahead file.
            return list(tmp_path.glob("*-wal"))
        others = "datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        return column(database, f"SELECT pid FROM pg_stat_activity WHERE {others}")

    (locks := tmp_path / "locks").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(locks))
    before = threads()
    with Rig(database) as rig:
        engine = rig.engine(note)
        engine.submit("clerk", turns(call("note")))
        engine.work(until_idle=True)
        assert threads() - before and connections() and os.listdir(locks)
    eventually(lambda: threads() <= before and not connections())
    assert (os.listdir(locks), column(database, "SELECT id FROM workflow_workers WHERE gone IS NULL")) == ([], [])
    with pytest.raises(InputError, match="closed"):
        engine.run("clerk", turns())
