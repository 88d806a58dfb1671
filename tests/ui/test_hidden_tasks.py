"""The pages of a task, an operation and a thread show nothing of a task that the viewer may not see."""

from urllib.parse import quote

import pytest

from tests.support.rig import turns
from workflow import Ledger, ToolError, tool
from workflow.testing import call, refuse, say

CARD, PREFIX = "4111-2222-3333-4444", "/staff/desk"


def crawl(site, prefix, *paths):
    """The body of every page that can be reached from these, and of every text of their tasks, by its address."""
    pending, bodies = set(paths), {}
    while pending:
        reply = site.ask(path := pending.pop())
        assert reply.status == 200 or path in paths or "/step?" in path, (path, reply.body)
        bodies[path] = reply.body
        links = set(reply.all('href="(/[^"#]*)'))
        assert all(link.startswith(prefix) for link in links)
        pending |= {link for link in links if any(f"/{kind}" in link for kind in ("tasks/", "operations/", "thread?"))}
        if "/tasks/" in path and reply.status == 200:
            id, seqs = path.rpartition("/")[2], reply.all('id="step-(.*?)"')
            pending |= {f"{prefix}/step?task={id}&{key}={seq}" for seq in seqs for key in ("seq", "line")}
            pending.add(f"{prefix}/step?task={id}&event=1")
        pending -= bodies.keys()
    return bodies


@pytest.fixture
def family(office):
    """SECRET is in whatever the agent `vault` says or is given, and in nothing that `front` makes itself."""
    rig = office.rig

    @tool(key="order", sensitive=("card",))
    def pay(order: str, card: str) -> str:
        if order == "bad":
            raise ToolError("NO", f"SECRET error for {card}")
        return f"SECRET receipt for {card}" if order == "theirs" else f"Receipt for {card}"

    @tool(undoes=pay)
    def unpay(order: str) -> str:
        return "SECRET return"

    def model(turn):
        if turn.items[-1].get("type") == "function_call_output":
            return say("SECRET answer" if turn.input.startswith(("vault", "ask")) else "Done")
        who, _, order = turn.input.split()[0].partition(":")
        if order == "rude" and who == "ask":
            return refuse("SECRET refusal")
        if who == "child":
            return call("vault", input=f"ask:{order}")
        return call("unpay", order="mine") if order == "undo" else call("pay", order=order, card=CARD)

    rig.server.script = model
    vault = rig.agent(pay, unpay, name="vault")
    engine = rig.open(vault, rig.agent(pay, unpay, vault.as_tool(), name="front"))
    for id, agent, text in (
        ("maker", "vault", "vault:theirs SECRET input"),
        ("replayer", "front", "front:theirs"),
        ("owner", "front", "front:mine"),
        ("sharer", "vault", "vault:mine SECRET input"),
        ("parent", "front", "child:bad"),
        ("refused", "front", "child:rude"),
    ):
        engine.run(agent, text, id=id, thread=f"with-{id}" if id == "parent" else None)
    engine.run("vault", "vault:undo SECRET input", id="undoer")
    for id, agent in (("earlier", "vault"), ("later", "front")):
        engine.run(agent, f"{agent}:bad SECRET" if agent == "vault" else "front:fine", id=id, thread="chat")
    with Ledger([pay], rig.url, name="direct", clock=rig.clock) as ledger:
        ledger.call(pay, {"order": "theirs", "card": CARD})
    return office


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", PREFIX])
@pytest.mark.parametrize(
    "access",
    [
        {"may": lambda user, action, task: not task or task.agent != "vault"},
        {"may": None, "scope": lambda user: {"agent": "front"}},
    ],
    ids=["may", "scope"],
)
def test_no_page_shows_what_a_hidden_task_said_or_was_given(family, access, prefix):
    rig = family.rig
    paths = [f"/tasks/{id}" for id in rig.column("SELECT id FROM workflow_tasks")]
    paths += [f"/operations/{id}" for id in rig.column("SELECT id FROM workflow_operations")]
    site = family.desk(prefix=prefix, **access)
    bodies = crawl(site, prefix, *(prefix + path for path in paths))
    assert [path for path, body in bodies.items() if "SECRET" in body or CARD in body] == []
    for id in ("replayer", "parent", "owner", "later"):
        assert "a task that you may not see" in bodies[f"{prefix}/tasks/{id}"]
    assert "Receipt for ***" in bodies[f"{prefix}/tasks/owner"]
    assert site.get(f"{prefix}/tasks/owner").heading == "owner completed undone"
    assert site.get(f"{prefix}/thread?name=chat").all('id="message-(.*?)"') == ["later"]


@pytest.mark.slow
def test_whoever_may_see_both_tasks_is_shown_the_copy(family):
    site = family.desk()
    assert "SECRET receipt for ***" in site.get("/tasks/replayer").section("calls")
    assert "SECRET answer" in site.get("/tasks/parent").section("calls")


@pytest.mark.slow
def test_a_hidden_parent_holder_or_undo_is_not_named(office):
    rig = office.rig
    office.awaiting("hidden-first", thread="chat")
    office.engine.submit("clerk", turns(), id="second", thread="chat")
    boss = rig.open(rig.agent(rig.agent(name="helper").as_tool(), name="boss"))
    boss.run("boss", turns(call("helper", input=turns())), id="hidden-parent")
    office.failed("followed", thread="other")
    office.failed("hidden-follower", thread="other")
    office.failed("last", thread="other")
    office.completed("undone")
    rig.output("undo", "undone", "--by", "ops")
    site = office.desk(may=lambda user, action, task: not task or not task.id.startswith(("hidden", "undo_")))
    child = rig.value("SELECT id FROM workflow_tasks WHERE role = 'child'")
    for path in (
        "/tasks/second",
        "/thread?name=chat",
        f"/tasks/{child}",
        "/tasks/undone",
        "/tasks/followed",
        "/tasks/last",
    ):
        body = site.get(path).body
        assert "a task that you may not see" in body and "hidden-" not in body and "undo_" not in body


@pytest.mark.slow
def test_a_redo_does_not_show_what_a_hidden_first_try_did(office):
    rig, rows = office.rig, [{"id": "hidden", "input": "Help"}]
    rig.server.script = [call("refund", order_id="SECRET", cents=5), say("Paid")]
    office.engine.batch("clerk", rows, name="b")
    rig.server.script = [say("Done")]
    office.engine.batch("clerk", rows, name="b", redo=["hidden"])
    redo = rig.value("SELECT id FROM workflow_tasks WHERE redo_of = 'hidden'")
    path = f"/tasks/{quote(redo)}"
    assert "SECRET" in str(crawl(office.desk(), "", f"/step?task={quote(redo)}&seq=1"))
    assert "SECRET" not in str(crawl(office.desk(may=lambda user, action, task: not task or task.id == redo), "", path))


def test_a_lookalike_does_not_quote_the_key_of_a_hidden_task(office):
    office.lookalike("t")
    site = office.desk(may=lambda user, action, task: not task or task.id == "t")
    assert "A-7" in office.desk().get("/tasks/t").section("needs")
    assert "A-7" not in str(crawl(site, "", "/tasks/t", "/inbox", "/decide?task=t"))
