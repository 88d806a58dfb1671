"""Pruning one of the tasks that share an effect does not change who counts on that effect."""

import pytest

from tests.support.bookings import Seats, reserve
from tests.support.rig import codes, turns
from workflow.testing import call


def prune(engine, rig, name):
    rig.clock.advance(1)
    found = engine.prune(older_than=0, where={"metadata.name": name})
    assert {each.outcome for each in found} - {"erased_copy"} == {"pruned"}


def run(engine, name, *replies):
    return engine.run("clerk", turns(*replies), id=name, metadata={"name": name})


def undo(engine, task_id):
    return engine.wait(engine.undo(task_id).id)


@pytest.mark.parametrize("through_a_child", [False, True])
def test_a_task_that_was_undone_and_then_pruned_keeps_no_effect_in_use(rig, through_a_child):
    seats = Seats()
    engine = rig.open(rig.agent(seats.reserve, rig.agent(seats.reserve, name="helper").as_tool()))
    made = run(engine, "maker", reserve()).calls[0].operation_id
    run(engine, "sharer", call("helper", input=turns(reserve())) if through_a_child else reserve())
    assert (undo(engine, "sharer").status, seats.held) == ("completed", ["a"])
    prune(engine, rig, "sharer")

    answer = undo(engine, "maker").answer
    assert (answer["undone"], answer["still_in_use"]) == ([made], [])
    assert (seats.log, engine.verify()) == (["reserve a", "release a"], [])


def test_of_two_pruned_tasks_the_one_that_was_not_undone_keeps_the_effect_in_use(rig):
    seats = Seats()
    engine = rig.engine(seats.reserve)
    made = run(engine, "maker", reserve()).calls[0].operation_id
    for name in "undone", "standing":
        assert codes(run(engine, name, reserve())) == ["replayed"]
    undo(engine, "undone")
    for name in "undone", "standing":
        prune(engine, rig, name)

    assert (undo(engine, "maker").answer["still_in_use"], seats.held) == ([made], ["a"])


def test_a_pruned_redo_keeps_no_effect_of_its_row_in_use(rig):
    seats = Seats()
    engine, rows = rig.engine(seats.reserve), [{"id": "row", "input": turns(reserve()), "note": "first"}]
    engine.batch("clerk", rows)
    engine.batch("clerk", [rows[0] | {"note": "second"}], redo_changed=True)
    rig.clock.advance(1)
    assert [each.task_id for each in engine.prune(older_than=0, where={"context.note": "second"})] == ["row.redo-1"]

    assert (undo(engine, "row").answer["still_in_use"], seats.held) == ([], [])


def test_once_an_undone_maker_is_pruned_the_last_undo_fails_and_says_that_the_effect_stays(rig):
    seats = Seats()
    engine = rig.engine(seats.reserve)
    made = run(engine, "maker", reserve()).calls[0].operation_id
    run(engine, "sharer", reserve())
    assert undo(engine, "maker").answer["still_in_use"] == [made]
    prune(engine, rig, "maker")

    last = undo(engine, "sharer")
    assert (last.status, seats.held, engine.verify()) == ("failed", ["a"], [])
    assert f"its operation {made} cannot be undone" in last.error.message
