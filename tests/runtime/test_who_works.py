"""What a process waits for, and when it counts as a worker."""

from datetime import timedelta

from tests.support.rig import turns
from tests.support.waiting import eventually
from workflow import Engine, tool
from workflow.testing import call


def test_a_resume_leaves_a_task_that_is_not_due_until_tomorrow(rig):
    with Engine([rig.agent()], rig.url) as engine:  # a real clock, which skips no wait
        engine.submit("clerk", turns(), id="tomorrow", not_before=timedelta(days=1))
        engine.submit("clerk", turns(), id="soon", not_before=timedelta(seconds=0.2))
        assert {task.id: task.status for task in engine.resume()} == {"tomorrow": "queued", "soon": "completed"}
        assert [each.next.startswith("start at") for each in engine.forecast()] == [True]


def test_a_process_that_has_only_submitted_is_no_worker(rig):
    engine = rig.engine()
    engine.submit("clerk", turns())
    assert (engine.stats().live_workers, engine.stats().queue_depth) == (0, 1)
    engine.work(until_idle=True)
    assert engine.stats().live_workers == 0


def test_an_idle_worker_and_a_process_that_holds_a_task_both_count(rig):
    latch = rig.latch()

    @tool(effect="read")
    def look() -> None:
        latch.hold()

    web, idle = rig.engine(look), rig.open(rig.agent(name="other"))
    rig.run_until(latch, web, call("look"))
    assert web.stats().live_workers == 1
    working = rig.meanwhile(idle.work)
    eventually(lambda: web.stats().live_workers == 2)
    idle.stop()
    working.result()
