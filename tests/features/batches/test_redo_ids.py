"""A task whose id only looks like that of a redo is never taken for one."""

import json

import pytest

from tests.support.bookings import Seats, reserve
from tests.support.rig import codes, turns
from workflow import InputError

ROW = {"id": "ticket-7", "tenant": "acme", "input": turns(reserve())}
NEIGHBOUR = "ticket-7.redo-1"


def results(engine, folder, rows, **options):
    """Each row's id, and the redo that answered it."""
    engine.batch("clerk", rows, output=folder / "out.jsonl", **options)
    records = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    return [(each["id"], each.get("redone_as")) for each in records]


def test_erasing_a_tenant_takes_its_redo_and_leaves_another_tenants_task(rig):
    engine = rig.engine(Seats().reserve)
    engine.batch("clerk", [ROW])
    engine.run("clerk", turns(), id=NEIGHBOUR, tenant="globex")
    engine.batch("clerk", [ROW], redo=["ticket-7"])

    assert {each.task_id for each in engine.erase(tenant="acme")} == {"ticket-7", "ticket-7.redo-2"}
    assert {each.task_id for each in engine.erase("ticket-7")} == {"ticket-7", "ticket-7.redo-2"}
    assert (engine.get(NEIGHBOUR).answer, engine.verify()) == ("done", [])


def test_a_redo_passes_over_the_id_of_a_task_with_the_very_same_input(rig, tmp_path):
    seats = Seats()
    engine = rig.engine(seats.reserve)
    engine.batch("clerk", [ROW])
    engine.run("clerk", ROW["input"], id=NEIGHBOUR, tenant="acme")
    assert results(engine, tmp_path, [ROW]) == [("ticket-7", None)]

    for redo in "ticket-7.redo-2", "ticket-7.redo-3":
        assert results(engine, tmp_path, [ROW], redo=["ticket-7"]) == [("ticket-7", redo)]
    assert seats.log == ["reserve a"]


def test_a_redo_passes_over_the_ids_of_other_rows_and_never_goes_back_to_them(rig, tmp_path):
    engine = rig.engine(Seats().reserve)
    engine.batch("clerk", [ROW])
    others = [{"id": f"ticket-7.redo-{number}", "input": turns()} for number in range(1, 10)]

    # The limit keeps the other rows out of the log.
    assert results(engine, tmp_path, [ROW, *others], redo=["ticket-7"], limit=1)[0] == ("ticket-7", "ticket-7.redo-10")
    assert results(engine, tmp_path, [ROW], redo=["ticket-7"]) == [("ticket-7", "ticket-7.redo-11")]
    assert results(engine, tmp_path, [ROW, *others])[1:] == [(each["id"], None) for each in others]


def test_a_row_is_not_answered_by_another_rows_redo(rig):
    engine = rig.engine(Seats().reserve)
    engine.batch("clerk", [ROW])
    engine.batch("clerk", [ROW], redo=["ticket-7"])
    rows = [ROW, ROW | {"id": NEIGHBOUR}]

    with pytest.raises(InputError, match="belongs to a redo of the row 'ticket-7'"):
        engine.batch("clerk", rows)
    summary = engine.batch("clerk", rows, skip_bad_rows=True)
    assert (summary.skipped, summary.counts.total()) == (1, 1)


def test_an_undo_leaves_an_effect_that_the_neighbour_was_given(rig):
    seats = Seats()
    engine = rig.engine(seats.reserve)
    engine.batch("clerk", [ROW])
    neighbour = engine.run("clerk", ROW["input"], id=NEIGHBOUR, tenant="acme")
    engine.batch("clerk", [ROW], redo=["ticket-7"])
    assert codes(neighbour) == codes(engine.get("ticket-7.redo-2")) == ["replayed"]

    answer = engine.wait(engine.undo("ticket-7").id).answer
    assert (answer["still_in_use"], seats.held) == ([neighbour.calls[0].operation_id], ["a"])
    engine.wait(engine.undo(NEIGHBOUR).id)
    assert seats.log == ["reserve a", "release a"]
