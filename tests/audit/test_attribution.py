"""Who asked for a task, and which version of its agent did each part of the work."""

import asyncio

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import DBAPIError

from tests.audit.test_seal import as_its_owner
from tests.cli.conftest import _folder, sqlite_desk  # noqa: F401
from tests.support.log import error_of
from tests.support.rig import turns
from tests.support.sql import connect
from workflow import Agent, AsyncEngine, Blocked, Caller, DefinitionError, InputError, Ledger, Task, procedure, tool
from workflow.testing import call, crash_everywhere, say


@tool(key="order", approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return "refunded"


@tool(key="order")
def reserve(order: str) -> str:
    """Reserve an order."""
    return "reserved"


@tool(undoes=reserve, approval=True)
def release(order: str) -> str:
    """Release an order."""
    return "released"


REFUND, RESERVE = call("refund", order="42"), call("reserve", order="42")


def names(task):
    return task.submitted_by, sorted(task.requesters)


def submitters(rig):
    return dict(rig.query("SELECT task_id, submitted_by FROM workflow_audit_tasks"))


def versions(rig, view, order):
    return rig.column(f"SELECT agent_version FROM workflow_audit_{view} ORDER BY {order}")


def test_each_way_of_making_a_task_stores_its_name_and_none_is_made_up(rig):
    @procedure()
    def nothing(call: Caller) -> None: ...

    async def on_a_loop():
        async with AsyncEngine([rig.agent(client=rig.client())], rig.url) as other:
            await other.submit("clerk", turns(), id="async", by="async")

    engine = rig.open(rig.agent(), nothing)
    engine.run("clerk", turns(), id="run", by="run")
    list(engine.stream("clerk", turns(), id="stream", by="stream"))
    engine.submit("clerk", turns(), id="submit", by="submit")
    engine.submit("clerk", turns(), id="thread", by="thread", thread="chat")
    engine.run(nothing, {}, id="procedure", by="procedure")
    engine.batch("clerk", [{"id": "batch", "input": turns()}], by="batch")
    asyncio.run(on_a_loop())
    app = create_engine(rig.url.replace("postgresql://", "postgresql+psycopg://"))
    with app.begin() as connection:
        engine.submit("clerk", turns(), id="connection", by="connection", connection=connection)
    app.dispose()
    assert names(engine.run("clerk", turns(), id="nameless")) == (None, [])

    ways = ("run", "stream", "submit", "thread", "procedure", "batch", "async", "connection")
    assert submitters(rig) == {way: way for way in ways} | {"nameless": None}
    assert engine.verify() == []


@pytest.mark.parametrize("by", ["", " ", "a\nb", "x" * 257, 7])
def test_a_name_that_is_not_printable_text_is_refused(sqlite_rig, by):
    engine = sqlite_rig.engine()
    with pytest.raises(InputError, match="The name in by must be printable text"):
        engine.submit("clerk", turns(), by=by)
    with pytest.raises(InputError, match="The name in by must be printable text"):
        engine.batch("clerk", [{"id": "row", "input": turns()}], by=by)
    assert engine.list() == []


@pytest.mark.parametrize("first", ["ann", None])
def test_the_same_id_under_another_name_is_the_same_task_with_its_first_name(rig, first):
    engine = rig.engine(refund)
    task = engine.run("clerk", turns(REFUND), id="t", by=first)
    for again in engine.run, engine.submit:
        for by in "bob", None:
            assert names(again("clerk", turns(REFUND), id="t", by=by)) == names(task)
    assert (submitters(rig), len(rig.requests)) == ({"t": first}, 1)


def test_children_notices_and_undos_inherit_it_and_an_undo_names_who_asked_for_it(rig):
    heard = []

    @tool
    def tell(task: Task) -> None:
        heard.append(task.submitted_by)

    helper = rig.agent(reserve, release, name="helper")
    engine = rig.open(rig.agent(helper.as_tool(), on_finished=tell))
    engine.run("clerk", turns(call("helper", input=turns(RESERVE))), id="t", by="ann")
    engine.undo("t", by="bob")
    engine.work(until_idle=True)
    assert sorted((task.role or "", task.agent, *names(task)) for task in engine.list()) == [
        ("", "clerk", "ann", ["ann"]),
        ("child", "helper", "ann", ["ann"]),
        ("notice", "clerk", "ann", ["ann"]),
        ("undo", "clerk", "ann", ["ann", "bob"]),
        ("undo", "helper", "ann", ["ann", "bob"]),
    ]
    assert (heard, engine.verify()) == (["ann"], [])


def test_an_undo_that_goes_with_a_cancellation_names_who_cancelled(rig):
    engine = rig.engine(reserve, release, refund)
    engine.run("clerk", turns(RESERVE, REFUND), id="t", by="ann")
    engine.cancel("t", undo=True, by="bob")
    assert [names(task) for task in engine.list() if task.role] == [("ann", ["ann", "bob"])]


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_follow_up_has_its_own_name_and_the_requesters_of_its_history(rig, in_a_thread):
    helper = rig.agent(refund, name="helper")
    engine = rig.open(rig.agent(helper.as_tool()))
    replies = iter([say("noted"), say("noted"), call("helper", input="Go"), REFUND])
    rig.server.script = lambda _: next(replies)
    earlier, tasks = None, []
    for by in "ann", None, "bob":
        after = {"thread": "chat"} if in_a_thread else {"follows": earlier}
        tasks.append(engine.run("clerk", "Refund order 42 when you are told to.", by=by, **after))
        earlier = tasks[-1].id
    assert [names(task) for task in tasks] == [("ann", ["ann"]), (None, ["ann"]), ("bob", ["ann", "bob"])]
    assert [names(task) for task in engine.list(status="blocked", agent="helper")] == [("bob", ["ann", "bob"])]


def test_a_redo_inherits_unless_its_cells_changed_and_names_all_who_asked(rig):
    engine = rig.engine()

    def run(text, by, **options):
        engine.batch("clerk", [{"id": "row", "input": turns(say(text))}], by=by, **options)

    run("first", "ann")
    run("first", "eve")  # which adds no task
    run("first", "bob", redo=["row"])
    run("changed", "cy", redo_changed=True)
    run("changed", None, redo=["row"])
    run("changed again", None, redo_changed=True)
    assert [names(engine.get(id)) for id in sorted(engine.ids())] == [
        ("ann", ["ann"]),
        ("ann", ["ann", "bob"]),
        ("cy", ["ann", "bob", "cy"]),
        ("cy", ["ann", "bob", "cy"]),
        (None, ["ann", "bob", "cy"]),
    ]


def test_a_row_that_is_replaced_before_it_starts_is_the_correctors(rig):
    engine = rig.engine()
    for by in "ann", "bob":
        rows = [{"id": "same", "input": turns()}, {"id": "row", "input": turns(say(by))}]
        engine.batch("clerk", rows, by=by, name="b", submit_only=True)
    assert {task.id: names(task) for task in engine.list(status="queued")} == {
        "same": ("ann", ["ann"]),
        "row.redo-1": ("bob", ["ann", "bob"]),
    }


def test_a_ledgers_call_keeps_its_first_name_and_has_the_ledgers_version(rig):
    with Ledger([refund], rig.url, version="7") as ledger:
        with pytest.raises(InputError, match="The function for by gave None"):
            ledger.wrap(refund, by=lambda: None)("42")
        with pytest.raises(Blocked) as first:
            ledger.wrap(refund, by=lambda: "ann")("42")
        with pytest.raises(Blocked) as second:
            ledger.call(refund, {"order": "42"}, by="bob")
        assert (second.value.task_id, second.value.task.submitted_by) == (first.value.task_id, "ann")
        ledger.operator.approve(first.value.task_id, by="cy")
        assert ledger.call(refund, {"order": "42"}, by="ann") == "refunded"
    assert versions(rig, "attempts", "attempt") == ["7"]


def test_erasing_keeps_the_names_and_pruning_keeps_the_submitter(rig, tmp_path):
    engine = rig.open(rig.agent(version="1"))
    engine.run("clerk", turns(), id="a", by="ann")
    engine.run("clerk", turns(), id="b", by="bob", follows="a")
    rig.output("seal", "--output", tmp_path / "seal")
    engine.erase("a", "b")
    assert (names(engine.get("b")), versions(rig, "responses", "task_id")) == (("bob", ["ann", "bob"]), ["1", "1"])
    rig.clock.advance(2)
    engine.prune(older_than=1)
    assert (names(engine.get("b")), submitters(rig)) == (("bob", ["bob"]), {"a": "ann", "b": "bob"})
    rig.output("verify", "--seal", tmp_path / "seal")


def test_a_changed_name_or_version_is_refused_or_found(rig, tmp_path):
    engine = rig.open(rig.agent(refund, version="1"))
    engine.run("clerk", turns(REFUND), id="t", by="ann")
    rig.output("seal", "--output", tmp_path / "seal")
    forgery = text("UPDATE workflow_steps SET agent_version = '2', first_shown = 'x' WHERE seq = 2")
    with pytest.raises(DBAPIError, match="append-only"), connect(rig.url) as connection:
        connection.execute(forgery)
    with as_its_owner(rig.url) as connection:
        connection.execute(text("UPDATE workflow_steps SET agent_version = '2' WHERE seq = 2"))
        connection.execute(text("UPDATE workflow_tasks SET submitted_by = 'bob'"))
    assert [each.message for each in engine.verify()] == ["The row's submitted_by is bob, but its steps imply ann."]
    found = rig.output("verify", "--seal", tmp_path / "seal", exits=1)
    assert "changed: task t, step 2:" in found and "changed: task t:" in found


@pytest.mark.slow
def test_each_request_and_attempt_has_the_version_that_made_it(rig):
    def deployed(version):
        return rig.open(rig.agent(reserve, refund, version=version))

    deployed("a1").submit("clerk", turns(RESERVE, REFUND, call("refund", order="43")), id="t", by="ann")
    deployed("b2").wait("t")
    for version in "c3", None:
        (engine := deployed(version)).approve("t", by="bob")
        engine.wait("t")
    assert (engine.get("t").status, engine.verify()) == ("completed", [])
    assert versions(rig, "responses", "turn") == ["b2", "b2", "c3", None]
    assert versions(rig, "attempts", "call_id") == ["b2", "c3", None]
    assert rig.column("SELECT agent_version FROM workflow_audit_steps WHERE kind = 'decision'") == [None, None]

    marked = [(each.step.kind, each.summary.partition("]")[0]) for each in engine.timeline("t").entries]
    assert [each for each in marked if each[1].startswith("[")] == [
        ("submitted", "[version a1"),
        ("request", "[version b2"),
        ("resumed", "[version c3"),
        ("resumed", "[no version"),
    ]
    shown = rig.output("show", "t")
    assert "agent clerk, version a1 then b2 then c3\n" in shown and " UTC by ann," in shown
    (task,) = rig.objects("show", "t")
    assert (task["submitted_by"], task["requesters"], task["steps"][0]["agent_version"]) == ("ann", ["ann"], "a1")
    assert [each["submitted_by"] for each in rig.objects("export", "tasks")] == ["ann"]


def test_a_version_changes_no_id_and_adds_no_step_or_commit(sqlite_rig):
    rig, cost = sqlite_rig, []
    for version in None, "1":
        engine = rig.open(rig.agent(reserve, version=version), probe=(points := []).append)
        engine.prepare()
        points.clear()
        task = engine.run("clerk", turns(call("reserve", order=str(version))), id=str(version))
        cost.append((len(points), task.state.seq))
    assert cost[0] == cost[1]

    later = rig.open(rig.agent(reserve, version="2"))
    assert later.run("clerk", task.input, id="1") == task
    assert later.run("clerk", task.input).calls[0].envelope["replayed"]
    assert rig.value("SELECT count(*) FROM workflow_definitions") == 1
    row = [{"id": "row", "input": turns()}]
    engine.batch("clerk", row)
    assert later.batch("clerk", row, redo_changed=True).redone == 0


def test_a_procedure_and_its_child_each_have_their_own_version(rig):
    helper = rig.agent(name="helper", version="h1").as_tool()

    @procedure(tools=[helper], version="p1")
    def ask(call: Caller) -> None:
        call(helper, input=turns())

    assert (ask.replace(name="other").version, helper.child.replace(max_turns=2).version) == ("p1", "h1")
    rig.open(ask.replace(version="p2")).run("ask", {})
    assert rig.query(
        "SELECT DISTINCT t.agent, s.agent_version FROM workflow_audit_steps s "
        "JOIN workflow_audit_tasks t ON t.task_id = s.task_id ORDER BY 1"
    ) == [("ask", "p2"), ("helper", "h1")]


@pytest.mark.parametrize("version", ["", 3, "1\n", "x" * 257])
def test_a_version_that_is_not_printable_text_is_refused(sqlite_rig, version):
    with pytest.raises(DefinitionError, match="Agent 'clerk': version is not usable"):
        sqlite_rig.agent(version=version)


def test_the_commands_store_the_name_that_they_are_given(sqlite_desk):  # noqa: F811
    desk = sqlite_desk
    (desk.folder / "rows.csv").write_text("id,input\nrow,hello\n")
    desk("run", "hello", "--id", "named", "--by", "ann")
    desk("run", "hello", "--id", "nameless")
    desk("batch", "rows.csv", "--app", desk.app, "--by", "bob")
    desk("batch", "rows.csv", "--app", desk.app, "--redo", "row", "--by", "cy")
    assert submitters(desk) == {"named": "ann", "nameless": None, "row": "bob", "row.redo-1": "bob"}
    assert "\n  also asked for by cy\n" in desk.output("show", "row.redo-1")
    assert "printable text" in error_of(desk("run", "hello", "--by", "", exits=2))


@pytest.mark.slow
def test_the_name_and_the_version_survive_a_crash_at_every_point():
    def check(outcome):
        assert (outcome.task.submitted_by, outcome.task.state.submitted.agent_version) == ("ann", "1")

    agent = Agent("clerk", tools=[reserve], version="1")
    assert len(crash_everywhere(agent, "Reserve 42", [RESERVE, say("done")], check, by="ann")) > 1
