import gc

import pytest

from tests.support.rig import turns
from workflow import tool
from workflow.testing import call


@pytest.fixture
def threshold():
    before = gc.get_threshold()
    yield gc.set_threshold
    gc.set_threshold(*before)


def test_an_engine_leaves_the_collector_alone(sqlite_rig, threshold):
    threshold(700)
    sqlite_rig.engine().run("clerk", turns())
    assert gc.get_threshold()[0] == 700


def test_a_task_leaves_no_cycle_that_would_hold_its_results(sqlite_rig, threshold):
    result = "x" * 1000

    @tool(key="order_id")
    def refund(order_id: str) -> str:
        return result

    engine = sqlite_rig.engine(refund)
    gc.collect()
    threshold(0)
    assert engine.run("clerk", turns(call("refund", order_id="42"))).status == "completed"
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        assert [each for each in gc.garbage if type(each).__module__.startswith("workflow.l")] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
