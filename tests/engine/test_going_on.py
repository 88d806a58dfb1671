"""A stored task goes on when another call, or another worker, takes it up."""

import pytest

from tests.support.payments import REFUND, Payments
from tests.support.rig import PATIENCE, codes, turns
from workflow import DefinitionError, tool
from workflow.testing import call


@pytest.mark.parametrize("before", ["submit", "approve"])
def test_run_continues_a_stored_task_whose_client_is_a_function(rig, before):
    refund, client = (payments := Payments()).tool(approval=before == "approve"), rig.client()
    engine = rig.open(rig.agent(refund, client=lambda task: client))
    if before == "submit":
        engine.submit("clerk", turns(REFUND), id="t")
    else:
        engine.approve(engine.run("clerk", turns(REFUND), id="t").id)

    task = engine.run("clerk", turns(REFUND), id="t")
    assert (task.status, codes(task), payments.refunds) == ("completed", ["ok"], [("42", 500)])


def test_an_old_worker_stops_at_an_undo_whose_key_has_changed_and_a_new_one_finishes(rig):
    effects = []

    def deploy(key):
        @tool(key=key)
        def reserve(trip: str, seat: str) -> None:
            effects.append("reserve")

        @tool(undoes=reserve)
        def release(trip: str, seat: str) -> None:
            effects.append("release")

        return rig.engine(reserve, release)

    old = deploy("trip")
    old.prepare()
    new = deploy(("trip", "seat"))
    new.accept("clerk")
    new.run("clerk", turns(call("reserve", trip="T", seat="1A")))

    with pytest.raises(DefinitionError, match="accepted after this process started"):
        old.run("clerk", turns(call("release", trip="T", seat="1A")), id="t")
    assert (new.verify(), effects) == ([], ["reserve"])
    task = new.wait("t", timeout=PATIENCE)
    assert (task.status, codes(task), effects, new.verify()) == ("completed", ["ok"], ["reserve", "release"], [])
