"""A thread as a conversation."""

import pytest
from sqlalchemy import Engine, event

from tests.support.rig import turns
from tests.ui.serving import anything
from workflow import Operator
from workflow.store.tasks import read_logs, read_own_logs, read_rows, tasks_of
from workflow.testing import Fault, call, refuse, say
from workflow.ui.pages import thread

CHAT = "/thread?name=chat&tenant=acme"


def _reply(turn):
    word, _, rest = turn.input.partition(" ")
    if word == "Refund" and turn.items[-1].get("role") == "user":
        return call("refund", order_id=rest, cents=int(rest))
    return refuse("No.") if word == "Rude" else say(f"Heard: {turn.input}")


@pytest.fixture
def chat(office):
    office.rig.server.script = _reply
    return lambda id, text, **options: office.engine.run(
        "clerk", text, **{"id": id, "thread": "chat", "tenant": "acme"} | options
    )


def messages(page):
    return page.all('id="message-(.*?)"')


def test_each_message_has_its_calls_and_its_answer_or_why_it_has_none(office, chat):
    chat("paid", "Refund 5", by="maria")
    chat("rude", "Rude <b>words</b>")
    chat("dropped", "Refund 200")
    office.engine.cancel("dropped", by="ops", reason="Asked twice")
    chat("other", "Another tenant's", tenant="globex")
    chat("asks", "Refund 500")
    parts = [{"type": "input_text", "text": "And this?"}, {"type": "input_image", "image_url": "https://a.example/b"}]
    office.engine.submit("clerk", [{"role": "user", "content": parts}], id="next", thread="chat", tenant="acme")
    site = office.desk(prefix="/desk")
    page = site.get(site.get("/desk/tasks/next").link("<bdi>chat</bdi>"))
    assert messages(page) == ["paid", "rude", "dropped", "asks", "next"]
    said = page.section("messages")
    for words in (
        'maria Refund 5 ok refund {" order_id ": " 5 ", " cents ": 5} clerk Heard: Refund 5',
        "Rude <b>words</b> clerk No answer: it failed. MODEL_REFUSED",
        "not run refund",
        "No answer: it was cancelled by ops . Asked twice",
        "needs a person refund",
        "And this? [input_image] clerk No answer yet.",
        "An earlier message of its thread has not ended. It waits for asks",
    ):
        assert words in said
    assert all(link.startswith(("/desk/", "#")) for link in page.all('href="(.*?)"'))
    site.decide(site.get(page.link("Decide on this message")).forms[0], "approve")
    office.engine.resume()
    assert "No answer yet" not in site.get(f"/desk{CHAT}").section("messages")
    assert office.paid == [("5", 5), ("500", 500)]


def test_a_message_links_to_a_child_that_needs_a_person_and_to_an_outcome_that_it_left_unknown(office):
    rig = office.rig
    office.unknown("left", thread="a")
    office.engine.cancel("left", by="ops")
    boss = rig.open(rig.agent(rig.agent(*office.tools, name="payer").as_tool(), name="boss"))
    boss.run("boss", turns(call("payer", input=turns(call("refund", order_id="1", cents=500)))), thread="b")
    site = office.desk()
    left = site.get(site.get("/thread?name=a").link("Say whether its last side effect happened"))
    child = site.get(site.get("/thread?name=b").link("Decide on a task that it started"))
    assert "applied" in left.forms[0].choices and "approve" in child.forms[0].choices


@pytest.mark.parametrize("hidden", [(), ("m0", "m3", "m4", "m7")])
def test_paging_starts_at_the_end_and_meets_each_message_once(office, chat, monkeypatch, hidden):
    monkeypatch.setattr(thread, "MESSAGES_A_PAGE", 3)
    ids = [chat(f"m{number}", "Hello").id for number in range(8)]
    ids = [id for id in ids if id not in hidden]
    site = office.desk(may=(lambda user, action, task: not task or task.id not in hidden) if hidden else None)
    back = [site.get(CHAT)]
    while link := back[-1].link("Earlier messages"):
        back.append(site.get(link))
    forth = [back[-1]]
    while link := forth[-1].link("Later messages"):
        forth.append(site.get(link))
    assert messages(back[0]) == ids[-3:]
    assert (
        [id for page in back[::-1] for id in messages(page)] == ids == [id for page in forth for id in messages(page)]
    )
    assert messages(site.get(f"{CHAT}&at=m5")) == [id for id in ids if id <= "m5"][-3:]
    assert not site.get(f"{CHAT}&at={ids[-1]}").link("Later messages")


def test_a_thread_that_is_not_there_or_not_the_viewers_is_not_found(office, chat):
    chat("m", "Hello")
    chat("elsewhere", "Hello", thread="other")
    site, scoped = office.desk(), office.desk(scope=lambda user: {"tenant": "globex"})
    paths = ("/thread", "/thread?name=chat", f"{CHAT}&at=elsewhere", f"{CHAT}&before=none", "/thread?name=%00")
    assert [site.ask(path).status for path in paths] == [400, 404, 404, 404, 400]
    assert [scoped.ask(path).status for path in (CHAT, f"{CHAT}&at=m")] == [404, 404]
    one_at_a_time = office.desk(may=lambda user, action, task: task is not None)
    assert one_at_a_time.ask(CHAT).status == 403 and "/thread" not in one_at_a_time.get("/tasks/m").body


@pytest.mark.slow
def test_a_longer_thread_takes_no_more_statements(office, chat):
    site, counts, statements = office.desk(may=anything), [], []

    def count(connection, cursor, statement, *_):
        statements.extend(["workflow_steps"] if "workflow_steps" in statement else [])

    for numbers in (range(45), range(45, 70)):
        last = [chat(f"m{number}", f"Refund {number}").id for number in numbers][-1]
        event.listen(Engine, "before_cursor_execute", count)
        site.get(CHAT), site.get(f"/tasks/{last}")
        event.remove(Engine, "before_cursor_execute", count)
        counts.append(len(statements))
        statements.clear()
    assert 0 < counts[0] == counts[1] < 45


def test_may_is_given_the_task_that_the_engine_gives(office, chat):
    chat("first", "Refund 5", by="maria")
    chat("second", "Hello", by="tom")
    office.rig.server.inject(Fault.http(400, code="context_length_exceeded"))
    chat("third", "Refund 500")
    given = {}
    office.desk(may=lambda user, action, task: not task or bool(given.setdefault(task.id, task))).get(CHAT)
    assert given["third"].requesters == {"maria", "tom"}
    assert {id: task.to_json() for id, task in given.items()} == {id: office.engine.get(id).to_json() for id in given}


def test_a_task_reads_the_same_without_the_tasks_that_it_follows(history):
    def both(connection):
        rows = list(read_rows(connection, history.column("SELECT id FROM workflow_tasks")).values())
        logs = read_logs(connection, rows), read_own_logs(connection, rows)
        return [[task.to_json() for task in tasks_of(connection, each)] for each in logs]

    with Operator(history.url) as operator:
        whole, own = operator.open().read(both)
    assert whole == own and len(own) > 20
