import asyncio

from tests.support.rig import turns


def test_a_callback_is_awaited_and_its_error_does_not_end_the_work(sqlite_rig, caplog):
    heard = []

    async def on_task(task):
        await asyncio.sleep(0)
        heard.append(task.id)
        raise ConnectionError("the webhook is down")

    engine = sqlite_rig.engine()
    for id in "abc":
        engine.submit("clerk", turns(), id=id)
    engine.work(until_idle=True, concurrency=1, on_task=on_task)
    assert (sorted(heard), engine.counts()["completed"]) == (["a", "b", "c"], 3)
    assert caplog.text.count("on_task raised for task") == 3 and "the webhook is down" in caplog.text
