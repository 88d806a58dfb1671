import pytest

from tests.support.rig import Rig
from workflow import TextDelta
from workflow.testing import Hold, Reply, say


@pytest.mark.slow
def test_threads_and_live_text_work_through_pgbouncer(pgbouncer_url):
    hold = Hold(after_events=5)
    with Rig(pgbouncer_url, [Reply(say("It ships today."), hold=hold), say("You are welcome.")]) as rig:
        worker, web = rig.open(rig.agent(delivery="stream")), rig.engine()
        web.submit("clerk", "When?", id="first", thread="ann")
        web.submit("clerk", "Thanks.", id="second", thread="ann")
        working = rig.meanwhile(worker.work, until_idle=True)

        assert next(each for each in web.watch("first") if isinstance(each, TextDelta)).text == "It s"
        hold.release()
        working.result()

        assert list(web.watch("second"))[-1].task.answer == "You are welcome."
