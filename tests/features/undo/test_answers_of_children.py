"""No task goes on believing in an effect that the engine has undone, though it heard of it only in a child's answer."""

import json

import pytest

from tests.support.bookings import Seats, release, reserve
from tests.support.rig import codes, turns
from workflow import DecisionRefused, tool
from workflow.common.clock import Moment
from workflow.common.codes import Role
from workflow.log import steps
from workflow.loop.actions import Attempt, Observed, Plan
from workflow.loop.calls import decide_call
from workflow.loop.fold import fold
from workflow.runtime.planning import Planning, plan_call
from workflow.testing import call, say
from workflow.wiring import BINDERS, RULES

pytestmark = pytest.mark.slow

LOOK = call("look")


class Row:
    """A batch row that reserves a seat through `depth` children, and then looks around."""

    def __init__(self, rig, depth, **child_options):
        self.seats, self.while_looking = Seats(), lambda: None

        @tool(effect="read")
        def look() -> None:
            self.while_looking()

        booking, self.first_call = self.seats.reserve, reserve()
        for name in ["grandchild", "child"][2 - depth :]:
            booking = rig.agent(booking, name=name).as_tool(**child_options)
            self.first_call = call(name, input=turns(self.first_call))
        self.tools = booking, look
        self.engine = rig.open(rig.agent(*self.tools), rig.agent(self.seats.reserve, self.seats.release, name="other"))
        self.rows, self.rig = [{"id": "row", "input": turns(self.first_call, LOOK)}], rig

    def run(self):
        self.engine.batch("clerk", self.rows)
        return self

    def redo(self):
        self.engine.batch("clerk", self.rows, redo=["row"])
        return self.engine.get("row.redo-1")

    def redo_until_it_looks(self):
        """Returns a function that lets the redo finish, and returns it."""
        latch = self.rig.latch()
        self.while_looking = latch.hold
        return self.redo_until(latch)

    def redo_until(self, latch):
        running = self.rig.meanwhile(self.redo)
        latch.wait()
        return lambda: latch.open() or running.result()

    def redo_and_fail(self):
        self.rig.open(self.rig.agent(*self.tools, max_turns=2)).batch("clerk", self.rows, redo=["row"])
        redo = self.engine.get("row.redo-1")
        assert (redo.status, codes(redo)[0]) == ("failed", "replayed")

    def id_of(self, name):
        return self.engine.ids(agent=name)[0] if name.endswith("child") else name

    def undo(self, task_id):
        undo = self.engine.wait(self.engine.undo(task_id).id)
        assert undo.status == "completed"
        return undo.answer


@pytest.mark.parametrize(("undone", "last"), [("row", "row.redo-1"), ("child", "child"), ("grandchild", "row")])
def test_a_seat_stays_while_a_redo_counts_on_the_answer_that_reported_it(rig, undone, last):
    row = Row(rig, 2).run()
    ids = {name: row.id_of(name) for name in ("row", "child", "grandchild", "row.redo-1")}
    finish = row.redo_until_it_looks()

    answer = row.undo(ids[undone])

    assert (row.seats.held, answer["undone"], len(answer["still_in_use"])) == (["a"], [], 1)
    if undone != "grandchild":
        assert [(each["tool"], each["reason"]) for each in answer["still_standing"]] == [("reserve", "in_use")]
    assert codes(finish()) == ["replayed", "ok"]
    answer = row.undo(ids[last])
    assert (row.seats.log, len(answer["undone"]), answer["still_in_use"]) == (["reserve a", "release a"], 1, [])
    assert rig.contradictions() == []


@pytest.mark.parametrize("maker", ["the child", "another task"])
def test_the_undo_of_a_third_task_leaves_a_seat_that_a_redo_heard_of(rig, maker):
    row = Row(rig, 1)
    if maker == "the child":
        row.run()
    row.engine.run("other", turns(reserve()), id="third")
    finish = row.run().redo_until_it_looks()

    row.undo("row")
    row.undo("third")

    assert row.seats.held == ["a"]
    row.undo(finish().id)
    assert row.seats.log == ["reserve a", "release a"]


def test_the_undo_of_a_redo_leaves_and_names_what_the_first_task_counts_on(rig):
    row = Row(rig, 1).run()
    answer = row.undo(row.redo().id)
    assert (row.seats.held, answer["undone"]) == (["a"], [])
    assert [(each["tool"], each["reason"]) for each in answer["still_standing"]] == [("reserve", "in_use")]


@pytest.mark.parametrize("undone", ["row", "child", "grandchild"])
def test_an_answer_is_not_given_if_an_undo_came_while_that_was_being_authorized(rig, undone):
    holds = []

    def authorize(ctx, input):
        if holds:
            holds.pop()()
        return True

    row, latch = Row(rig, 2, authorize=authorize).run(), rig.latch()
    holds.append(latch.hold)
    finish = row.redo_until(latch)

    row.undo(row.id_of(undone))

    assert (row.seats.held, codes(finish())) == ([], ["SIDE_EFFECTS_CLOSED", "ok"])


def test_an_answer_is_not_given_after_an_undo_that_was_cancelled_part_way(rig):
    seats = Seats(approval=lambda ctx, trip: trip == "a")
    engine = rig.engine(rig.agent(seats.reserve, name="child").as_tool())
    rows = [{"id": "row", "input": turns(call("child", input=turns(reserve("a"), reserve("b"))))}]
    engine.batch("clerk", rows)
    undo = engine.undo("row")
    engine.resume()
    engine.cancel(undo.id)

    engine.batch("clerk", rows, redo=["row"])

    assert (seats.held, codes(engine.get("row.redo-1"))) == (["a"], ["SIDE_EFFECTS_CLOSED"])


@pytest.mark.parametrize("depth", [0, 1])
def test_a_failed_redo_is_not_retried_once_what_it_was_given_has_been_undone(rig, depth):
    row = Row(rig, depth).run()
    row.redo_and_fail()
    row.engine.retry("row.redo-1", dry_run=True)

    row.undo("row")

    assert row.seats.held == []
    for dry_run in (True, False):
        with pytest.raises(DecisionRefused, match=r"Redo its row again.*workflow show row\.redo-1"):
            row.engine.retry("row.redo-1", dry_run=dry_run)


@pytest.mark.parametrize("depth", [0, 1])
def test_a_redo_that_is_retried_first_counts_on_the_seat_again(rig, depth):
    row = Row(rig, depth).run()
    row.redo_and_fail()
    row.engine.retry("row.redo-1")

    row.undo("row")

    assert (row.engine.wait("row.redo-1").status, row.seats.held) == ("completed", ["a"])


def test_a_follow_up_starts_its_own_child_which_shares_the_seat(rig):
    row = Row(rig, 1)
    row.engine.run("clerk", turns(row.first_call, say("done"), row.first_call), id="row")
    follow_up = row.engine.run("clerk", turns(row.first_call, say("done"), row.first_call), follows="row")
    assert codes(follow_up) == ["ok"]

    row.undo("row")
    assert row.seats.held == ["a"]
    row.undo(follow_up.id)
    assert row.seats.log == ["reserve a", "release a"]


def test_the_undo_of_a_child_asks_none_of_the_guards_of_its_tool(rig):
    asked = []

    def guard(answer):
        return lambda ctx, input: asked.append(input) or answer

    row = Row(rig, 1, authorize=guard(True), approval=guard(False)).run()
    asked.clear()
    row.undo("row")
    assert (row.seats.held, asked) == ([], [])


@pytest.mark.parametrize("depth", [0, 2])
def test_a_redo_is_not_told_of_a_seat_that_another_tasks_model_released(rig, depth):
    row = Row(rig, depth).run()
    row.engine.run("other", turns(release()))
    assert (row.seats.held, codes(row.redo())) == ([], ["SIDE_EFFECTS_CLOSED", "ok"])


@pytest.mark.parametrize("depth", [0, 1])
def test_a_follow_up_of_a_redo_is_told_that_the_first_task_was_undone(rig, depth):
    row = Row(rig, depth).run()
    redo = row.redo()
    row.undo("row")
    row.engine.run("clerk", turns(), follows=redo.id)
    assert (row.seats.held, json.dumps(rig.requests[-1]["input"]).count("An undo was asked for")) == ([], 1)


def test_the_undo_of_a_child_is_an_attempt_which_a_stop_or_a_pause_holds_back(sqlite_rig):
    child, now = sqlite_rig.agent(name="child").as_tool(), Moment(1000.0)
    log = [
        steps.Submitted(seq=1, agent="clerk", limits=steps.Limits(9, 0), role=Role.UNDO, content='{"input":"Go."}'),
        steps.FunctionCall(seq=2, call_id="c", tool="child", turn=0, undoes="child_1", content='{"input":"Go."}'),
    ]
    state = fold("undo", log)
    planned = plan_call(Planning(state, Plan(state.calls["c"], child.terms), child, lambda _: None), BINDERS)
    state = fold("undo", [*log, steps.changed(planned.write.steps[0], seq=3)])
    observed = Observed(RULES, {"child": child.terms}, misfits={"c": None}, just_planned={"c"})

    action = decide_call(state, state.calls["c"], now, observed)

    assert isinstance(action, Attempt)
    assert action.instead.describe() == "start the undo of task child_1"
