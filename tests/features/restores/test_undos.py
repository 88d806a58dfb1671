"""A restore can take away either half of a pair of an effect and its undo."""

import json

import pytest

from tests.support.backups import sqlite_backup
from tests.support.bookings import Seats, give_up, release, reserve
from tests.support.rig import codes, turns
from workflow import DecisionRefused, Engine, InputError
from workflow.testing import call

pytestmark = pytest.mark.slow


@pytest.fixture
def restored(sqlite_rig, tmp_path):
    """Makes the calls that are `kept` and then those that are `lost`. Gives an engine on a backup from in between."""
    rig, engines = sqlite_rig, []

    def restored(seats, kept, lost):
        agent = rig.agent(seats.reserve, seats.release, give_up)
        with Engine([agent], rig.url, clock=rig.clock) as engine:
            engine.run(agent, turns(*kept))
            sqlite_backup(rig.url.removeprefix("sqlite:///"), tmp_path / "restored.db")
            forgotten = engine.run(agent, turns(*lost), id="lost")
        engines.append(Engine([agent], f"sqlite:///{tmp_path}/restored.db", clock=rig.clock))
        return engines[-1], forgotten

    yield restored
    for engine in engines:
        engine.close()


def listing(folder, *rows):
    (folder / "found.jsonl").write_text("\n".join(json.dumps(row | {"result": "done"}) for row in rows))
    return folder / "found.jsonl"


@pytest.mark.parametrize(("kept", "lost"), [([reserve()], [release()]), ([], [reserve(), release()])])
def test_an_undo_from_the_damaged_log_frees_its_key(restored, sqlite_rig, kept, lost):
    engine, _ = restored(seats := Seats(), kept, lost)
    engine.recover(from_log=sqlite_rig.url, nothing_lost=True)
    assert codes(engine.run("clerk", turns(reserve(), reserve()))) == ["ok", "replayed"]
    assert (seats.held, engine.verify()) == (["a"], [])


@pytest.mark.parametrize(
    ("cut_off", "kept", "lost", "then", "held"),
    [("reserve", [], reserve(), release(), []), ("release", [reserve()], release(), reserve(), ["a"])],
)
def test_a_call_does_not_wait_for_an_attempt_that_belongs_to_no_task(
    restored, sqlite_rig, tmp_path, cut_off, kept, lost, then, held
):
    errors = [ConnectionError()]

    def inside(name, ctx):
        if name == cut_off and errors:
            raise errors.pop()

    engine, _ = restored(seats := Seats(inside), kept, [lost])
    engine.recover(nothing_lost=True)
    engine.run("clerk", turns(), id="lost")  # so that it has forked, and its steps are not copied
    engine.recover(from_log=sqlite_rig.url)
    task = engine.run("clerk", turns(then))
    with pytest.raises(DecisionRefused, match="recover --from FILE"):
        engine.resolve(task.blocked.operation_id, applied="done")
    engine.recover(from_file=listing(tmp_path, {"operation_id": task.blocked.operation_id}))
    assert (codes(engine.wait(task.id)), seats.held, engine.verify()) == (["ok"], held, [])


@pytest.mark.parametrize(
    ("kept", "lost", "then", "held"),
    [
        ([reserve()], release(), reserve(), ["a"]),
        ([], reserve(), release(), []),
        ([reserve(), release()], reserve(), release(), []),
    ],
    ids=["undo", "effect", "second effect"],
)
def test_careful_mode_does_not_answer_from_the_backup(restored, tmp_path, kept, lost, then, held):
    engine, forgotten = restored(seats := Seats(), kept, [lost])
    engine.recover(carefully=True)
    task = engine.run("clerk", turns(then))
    assert (task.status, "may have forgotten" in task.blocked.message) == ("blocked", True)
    assert task.blocked.command.startswith(f"workflow retry {task.id}")
    engine.resume()
    assert engine.get(task.id).status == "blocked"
    engine.recover(from_file=listing(tmp_path, {"operation_id": forgotten.calls[0].operation_id}), finish=True)
    if len(kept) == 2:  # the call is bound to the first undo
        assert "submit a new one" in task.blocked.message
        engine.cancel(task.id)
        task = engine.submit("clerk", turns(then))
    else:
        engine.retry(task.id)
    assert (codes(engine.wait(task.id)), seats.held, engine.verify()) == (["ok"], held, [])


@pytest.mark.parametrize("name", ["reserve", "release"])
def test_a_key_that_names_no_single_operation_is_refused(restored, tmp_path, name):
    engine, _ = restored(Seats(), [reserve(), release()], [reserve(), release()])
    with pytest.raises(InputError, match=r"line 1: .* Give the operation_id"):
        engine.recover(from_file=listing(tmp_path, {"tool": name, "trip": "a"}))


@pytest.mark.parametrize("undoing", [release(), call("give_up")], ids=["model", "engine"])
def test_a_second_run_makes_no_second_pair(restored, sqlite_rig, undoing):
    engine, forgotten = restored(seats := Seats(), [], [reserve(), undoing])
    engine.recover(from_log=sqlite_rig.url, nothing_lost=True)
    assert engine.run("clerk", turns(reserve(), undoing), id="lost").status == forgotten.status
    assert (seats.log, engine.verify()) == (["reserve a", "release a"], [])
