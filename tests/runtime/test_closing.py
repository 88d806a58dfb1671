"""Closing never hangs, whatever else happens in the same turn of the event loop."""

import asyncio
from contextlib import closing

import pytest

from workflow.runtime.runs import ASKED_TO_STOP, Run
from workflow.runtime.watcher import Watcher
from workflow.wiring import store_at


@pytest.mark.parametrize("turns_later", range(3))
def test_the_watcher_closes_although_a_task_has_just_woken_it(sqlite_url, monkeypatch, turns_later):
    async def main(store):
        watcher, run = Watcher(store), Run(many=False)
        watcher.start()
        await asyncio.sleep(0.05)  # it is now idle, and waits to be woken
        waiting = asyncio.create_task(watcher.until_due("t", run))
        await asyncio.sleep(0)
        run.stop(ASKED_TO_STOP)
        for _ in range(turns_later):
            await asyncio.sleep(0)
        async with asyncio.timeout(10):
            await watcher.close()
        assert await waiting is False

    monkeypatch.setattr("workflow.runtime.watcher._TICK_SECONDS", 0)
    with closing(store_at(sqlite_url, set_up=True)) as store:
        store.open()
        asyncio.run(main(store))
