"""Workers that really die."""

import asyncio

import pytest

from tests.support import doomed
from tests.support.rig import PATIENCE, codes, turns
from workflow.common.clock import Clock
from workflow.runtime.resources import Isolation
from workflow.testing import call


@pytest.fixture
def engine(rig, tmp_path):
    return rig.engine(*doomed.agent(tmp_path).tools.values(), clock=Clock())


@pytest.fixture
def survives(rig, tmp_path):
    return lambda host=None: doomed.resume_in_a_process(rig.url, tmp_path, rig.server.env, host)


def test_a_write_whose_process_died_here_is_blocked_at_once_and_not_run_again(engine, survives, tmp_path):
    engine.submit("clerk", turns(call("fatal_write", name="refund")))
    assert not survives()
    [task] = engine.resume()
    assert (task.blocked.reason, doomed.entered(tmp_path, "refund")) == ("outcome_unknown", 1)
    assert not list(tmp_path.glob("workflow-worker-*"))


def test_a_process_that_died_on_another_host_keeps_its_tasks_until_its_lease_ends(rig, engine, survives, tmp_path):
    engine.submit("clerk", turns(call("poison", name="once", kills=1)), id="t")
    assert not survives(host="elsewhere")
    [expiry] = rig.column("SELECT expires_at FROM workflow_workers WHERE host = 'elsewhere'")
    engine = rig.engine(*doomed.agent(tmp_path).tools.values())
    rig.clock.set(expiry - 1)
    assert (engine.resume(), engine.get("t").status) == ([], "running")
    rig.clock.set(expiry + 1)
    assert codes(engine.resume()[0]) == ["ok"]


@pytest.mark.slow
def test_a_task_that_keeps_killing_its_worker_is_blocked_and_its_neighbours_finish(rig, engine, survives, tmp_path):
    engine.submit("clerk", turns(call("poison", name="poison", kills=99)), id="poison")
    for number in range(6):
        engine.submit("clerk", turns(*[call("innocent", name=f"n{number}")] * 3), id=f"n{number}")
    assert any(survives() for _ in range(8))
    assert engine.get("poison").blocked.reason == "crash_loop"
    assert [codes(engine.get(f"n{number}")) for number in range(6)] == [["ok"] * 3] * 6
    assert survives() and doomed.entered(tmp_path, "poison") <= 4


def test_crashes_use_up_no_attempts_and_a_retry_ends_a_crash_loop(rig, engine, survives):
    engine.submit("clerk", turns(call("poison", name="poison", kills=4)), id="t")
    assert [survives() for _ in range(4)] == [False] * 4
    assert [each.next.partition(":")[0] for each in engine.forecast()] == ["block (crash_loop)"]
    assert engine.resume()[0].blocked.command == "workflow retry t"
    engine.retry("t")
    assert (codes(engine.resume()[0]), rig.outcomes()) == (["ok"], ["interrupted"] * 4 + ["ok"])


def test_a_task_between_its_permit_and_its_authorizer_does_not_deadlock_with_an_isolated_one():
    async def main():
        isolation = Isolation()
        await isolation.enter("neighbour")
        isolating = asyncio.create_task(isolation.begin("suspect"))
        await asyncio.sleep(0)
        await asyncio.wait_for(isolation.enter("neighbour"), PATIENCE / 6)
        isolation.leave("neighbour")
        assert not isolating.done()
        isolation.leave("neighbour")
        await isolating
        assert not isolation.is_open_to("neighbour")

    asyncio.run(main())
