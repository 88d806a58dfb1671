import gc

import pytest

from tests.support.rig import turns
from workflow import Caller, procedure, tool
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


@pytest.mark.parametrize("is_procedure", [False, True])
def test_a_task_leaves_no_cycle_that_would_hold_its_results(sqlite_rig, threshold, is_procedure):
    result = "x" * 1000

    @tool(key="order_id")
    def refund(order_id: str) -> str:
        return result

    @procedure(tools=[refund])
    def clerk(call: Caller) -> str:
        return call(refund, order_id="42")

    engine = sqlite_rig.open(clerk) if is_procedure else sqlite_rig.engine(refund)
    input = {} if is_procedure else turns(call("refund", order_id="42"))
    gc.collect()
    threshold(0)
    assert engine.run("clerk", input).status == "completed"
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        assert [each for each in gc.garbage if type(each).__module__.startswith("workflow.l")] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
