"""What pruning and erasing must not make the log forget, or leave behind."""

from typing import Annotated

import pytest
from pydantic import AfterValidator

from tests.support.bookings import DAY, SIGN, Seats, Signatures, reserve, started
from tests.support.rig import codes, turns
from workflow import DefinitionError, Ledger, tool
from workflow.testing import call


def pruned(engine, **filters):
    return {each.task_id for each in engine.prune(**filters) if each.outcome == "pruned"}


def test_an_undo_leaves_what_a_pruned_task_was_given(rig, tmp_path):
    seats = Seats()
    engine = rig.engine(seats.reserve, Signatures().tool())
    first = engine.run("clerk", turns(reserve(), SIGN), id="slow")
    assert codes(engine.run("clerk", turns(reserve()), id="quick")) == ["replayed"]
    rig.clock.advance(2 * DAY)
    assert pruned(engine, older_than=DAY) == {"quick"}
    engine.seal(seal := tmp_path / "seal")
    engine.cancel("slow")
    answer = engine.wait(engine.undo("slow").id).answer
    assert (answer["still_in_use"], seats.held) == ([first.calls[0].operation_id], ["a"])
    assert ("prune_copy" in rig.output("show", "slow"), engine.verify(seal=seal)) == (True, [])


def with_a_child(rig, seats):
    helper = rig.agent(seats.reserve, name="helper")
    engine = rig.open(rig.agent(helper.as_tool(), Signatures().tool()))
    engine.run("clerk", turns(call("helper", input=turns(reserve())), SIGN), id="parent")
    rig.clock.advance(2 * DAY)
    engine.deliver(engine.get("parent").waiting.operation_id, result="signed")
    assert engine.wait("parent").status == "completed"
    return engine


def test_a_child_is_pruned_with_its_parent_and_no_task_before_its_age(sqlite_rig):
    engine = with_a_child(sqlite_rig, seats := Seats())
    assert pruned(engine, older_than=DAY) == set()
    sqlite_rig.clock.advance(2 * DAY)
    undo = engine.wait(engine.undo("parent").id)
    assert (undo.status, seats.held) == ("completed", [])
    assert (len(pruned(engine, older_than=DAY)), {task.role for task in engine.list()}) == (2, {"undo"})
    sqlite_rig.clock.advance(2 * DAY)
    assert (len(pruned(engine, older_than=DAY)), engine.ids(), engine.verify()) == (2, [], [])


def test_an_undo_fails_if_a_child_was_erased(sqlite_rig):
    engine = with_a_child(sqlite_rig, seats := Seats())
    engine.erase(started(engine, "child")[0].id)
    undo = engine.wait(engine.undo("parent").id)
    assert (undo.status, seats.held, engine.verify()) == ("failed", ["a"], [])
    assert "was erased" in undo.error.message


@pytest.mark.parametrize("before", [str, Annotated[str, AfterValidator(lambda text: text.removeprefix("#"))]])
def test_a_new_validator_of_a_key_is_noticed_after_pruning(sqlite_rig, before):
    paid = []

    def refunds(kind):
        @tool(key="order")
        def refund(order: kind) -> None:
            paid.append(order)

        return refund

    engine = sqlite_rig.engine(refunds(before))
    engine.run("clerk", turns(call("refund", order="ORD-1")))
    sqlite_rig.clock.advance(2 * DAY)
    engine.prune(older_than=DAY)
    assert codes(sqlite_rig.run([refunds(before)], call("refund", order="ORD-1"))) == ["replayed"]
    after = Annotated[str, AfterValidator(lambda text: text.removeprefix("ORD-"))]
    with pytest.raises(DefinitionError, match="the key of refund"):
        sqlite_rig.run([refunds(after)], call("refund", order="ORD-1"))
    assert paid == ["ORD-1"]


def test_a_task_cannot_be_slipped_into_an_earlier_pruning(rig):
    engine = rig.engine()
    engine.run("clerk", turns(), id="old")
    rig.clock.advance(2 * DAY)
    engine.run("clerk", turns(), id="awkward")
    assert (pruned(engine, older_than=DAY), engine.verify()) == ({"old"}, [])
    rig.query(
        "UPDATE workflow_tasks SET erased_at = 1, prune_id = (SELECT max(prune_id) FROM workflow_tasks)"
        " WHERE id = 'awkward'"
    )
    rig.query("DELETE FROM workflow_steps WHERE task_id = 'awkward'")
    assert [each.code for each in engine.verify()] == ["erasure"]
    rig.query("DELETE FROM workflow_tasks")
    assert [each.code for each in engine.verify()] == ["erasure"]


def test_erasing_a_person_takes_a_direct_calls_copy_of_their_result(rig):
    @tool(key="order")
    def refund(order: str) -> str:
        return "12 Acacia Avenue"

    with Ledger([refund], rig.url) as ledger:
        ledger.call(refund, {"order": "1"}, id="anns", context={"user": "ann"})
        ledger.call(refund, {"order": "1"}, id="again")
        for dry_run, outcome in (True, "would_erase"), (False, "erased"):
            found = ledger.operator.erase(where={"context.user": "ann"}, dry_run=dry_run)
            assert dry_run or "Acacia" not in rig.everything_stored()
            assert dry_run or ledger.operator.verify() == []
            assert [(each.task_id, each.outcome) for each in found] == [("anns", outcome), ("again", outcome)]
