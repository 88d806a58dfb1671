"""An undo where it meets deploys, children, threads and lookalikes."""

import json

import pytest

from tests.support.rig import codes, turns
from workflow import DecisionRefused, tool
from workflow.testing import call

HOLD, MAIL, PAY = call("hold", trip="a"), call("mail", to="x"), call("pay", trip="a")


class Airline:
    def __init__(self):
        self.effects = []

    def hold(self, *, with_undo=True, **options):
        @tool(**options or {"key": "trip"})
        def hold(trip: str) -> str:
            self.effects.append(f"hold {trip}")
            return "held"

        if with_undo:

            @tool(undoes=hold)
            def free(trip: str) -> str:
                self.effects.append(f"free {trip}")
                return "freed"

        return hold

    def mail(self):
        @tool(scope="task")
        def mail(to: str) -> str:
            self.effects.append(f"mail {to}")
            return "sent"

        return mail

    def pay(self):
        @tool(key="trip", approval=True)
        def pay(trip: str) -> str:
            self.effects.append(f"pay {trip}")
            return "paid"

        return pay


def with_child(rig, *child_tools, own=()):
    return rig.engine(rig.agent(*child_tools, name="kid").as_tool(), *own)


def ask_kid(*replies):
    return call("kid", input=turns(*replies))


@pytest.mark.parametrize("options", [{"key": "trip"}, {"scope": "call"}], ids=["key", "scope"])
@pytest.mark.parametrize("in_a_child", [False, True], ids=["own", "child"])
def test_a_worker_that_lacks_an_undo_leaves_its_task_to_one_that_has_it(rig, options, in_a_child):
    airline = Airline()

    def release_of_app(with_undo):
        hold = airline.hold(with_undo=with_undo, **options)
        return with_child(rig, hold) if in_a_child else rig.engine(hold)

    old = release_of_app(False)
    old.run("clerk", turns(ask_kid(HOLD) if in_a_child else HOLD), id="t")
    old.prepare()
    new = release_of_app(True)
    new.prepare()
    undo = new.undo("t")
    old.work(until_idle=True)
    assert (airline.effects, old.get(undo.id).finished_at) == (["hold a"], None)
    new.work(until_idle=True)
    assert (airline.effects, new.get(undo.id).status) == (["hold a", "free a"], "completed")


def test_an_undo_that_a_deploy_took_away_is_not_waited_for(sqlite_rig):
    airline = Airline()
    sqlite_rig.engine(airline.hold()).run("clerk", turns(HOLD), id="t")
    later = sqlite_rig.engine(airline.hold(with_undo=False))
    answer = later.wait(later.undo("t").id).answer
    assert [(each["tool"], each["reason"]) for each in answer["still_standing"]] == [("hold", "no_undo")]


def test_an_undo_names_each_effect_that_still_stands(rig):
    airline = Airline()
    mail = airline.mail()
    engine = with_child(rig, mail, own=[airline.hold(), mail])
    task = engine.run("clerk", turns(HOLD, MAIL, ask_kid(MAIL)), id="t")
    [child] = engine.list(agent="kid")
    answer = engine.wait(engine.undo("t").id).answer
    assert airline.effects == ["hold a", "mail x", "mail x", "free a"]
    assert answer["undone"] == [task.calls[0].operation_id]
    assert answer["still_standing"] == [
        {"tool": "mail", "operation_id": each.operation_id, "reason": "no_undo"}
        for each in (task.calls[1], child.calls[0])
    ]


def test_an_undo_names_an_effect_that_its_maker_still_counts_on(rig):
    airline = Airline()
    engine = rig.engine(airline.hold())
    made = engine.run("clerk", turns(HOLD), id="maker").calls[0].operation_id
    engine.run("clerk", turns(HOLD), id="sharer")
    answer = engine.wait(engine.undo("sharer").id).answer
    assert answer["still_standing"] == [{"tool": "hold", "operation_id": made, "reason": "in_use"}]
    assert airline.effects == ["hold a"]


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_child_is_not_undone_while_its_parent_goes_on(rig, dry_run):
    airline = Airline()
    engine = with_child(rig, airline.hold(), own=[airline.pay()])
    assert engine.run("clerk", turns(ask_kid(HOLD), PAY), id="parent").status == "blocked"
    with pytest.raises(DecisionRefused, match="workflow cancel parent --undo"):
        engine.undo(engine.ids(agent="kid")[0], dry_run=dry_run)
    engine.cancel("parent", undo=True)
    engine.resume()
    assert airline.effects == ["hold a", "free a"]


def test_a_thread_is_told_once_that_a_child_was_undone(rig):
    airline = Airline()
    engine = with_child(rig, airline.hold())
    engine.run("clerk", turns(ask_kid(HOLD)), thread="u")
    engine.wait(engine.undo(engine.ids(agent="kid")[0]).id)
    for _ in range(2):
        engine.run("clerk", "Is it held?", thread="u")
    assert json.dumps(rig.requests[-1]["input"]).count("An undo was asked for") == 1


def test_a_call_that_is_denied_as_a_lookalike_is_told_of_the_undo(rig):
    airline = Airline()
    engine = rig.engine(airline.hold())
    engine.run("clerk", turns(HOLD), id="first")
    assert engine.run("clerk", turns(call("hold", trip="A")), id="second").blocked.reason == "lookalike"
    engine.wait(engine.undo("first").id)
    engine.deny("second")
    assert "has been undone since" in engine.wait("second").tool_errors[0].message


@pytest.mark.parametrize("undone", ["the row", "its child", "nothing"])
def test_a_redo_is_not_given_the_answer_of_a_child_that_was_undone(rig, undone):
    airline = Airline()
    engine, rows = with_child(rig, airline.hold()), [{"id": "row", "input": turns(ask_kid(HOLD))}]
    engine.batch("clerk", rows)
    if undone != "nothing":
        engine.wait(engine.undo("row" if undone == "the row" else engine.ids(agent="kid")[0]).id)
    engine.batch("clerk", rows, redo=["row"])
    assert codes(engine.get("row.redo-1")) == ["replayed" if undone == "nothing" else "SIDE_EFFECTS_CLOSED"]
    assert airline.effects.count("hold a") == 1
