"""Who may see and decide what, on a desk that a host has mounted."""

import asyncio
import json
import signal
import subprocess
from urllib.parse import urlsplit

import pytest
from fastapi import FastAPI, HTTPException

from tests.support.rig import turns
from tests.ui.serving import Site, anything, hosting, signed_in
from workflow import DefinitionError, tool
from workflow.testing import call
from workflow.ui import desk

SPANNING = ("/", "/inbox", "/metrics", "/healthz", "/pause?batch=b")


def mounted(url, **options):
    host = FastAPI()
    host.mount("/shops/{id}/desk", desk(url, **{"user": signed_in} | options))
    return hosting(host)


def all_pages(site, prefix=""):
    """Every page that links lead to, by its address."""
    pending, pages = {f"{prefix}/"}, {}
    while pending:
        path = pending.pop()
        pages[path] = site.get(path)
        links = pages[path].all('(?:href|src|action)="([^"#]+)')
        assert all(link.startswith(f"{prefix}/") for link in links), path
        pending |= {link for link in links if "window=" not in link and not link.endswith("/find")} - pages.keys()
    return pages


def test_there_is_no_desk_without_a_user(sqlite_url):
    with pytest.raises(TypeError, match="user"):
        desk(sqlite_url)
    for options in ({"user": None}, {"user": "ana"}, {"user": signed_in, "scope": {"tenant": "a"}}):
        with pytest.raises(DefinitionError, match="function"):
            desk(sqlite_url, **options)


@pytest.mark.parametrize("name", ["user", "may", "scope"])
def test_a_function_with_other_parameters_is_refused_at_once(sqlite_url, name):
    with pytest.raises(DefinitionError, match=rf"must be a function such as {name}\("):
        desk(sqlite_url, **{"user": signed_in, name: lambda one, two: True})


@pytest.mark.parametrize("name", ["user", "may", "scope"])
def test_a_function_that_raises_is_named_and_its_message_goes_only_to_the_servers_log(office, caplog, name):
    async def faulty(*given):
        return given[-1] is None or {}["hunter2"]

    office.awaiting("t")
    form = office.desk().get("/inbox").forms[0]
    with hosting(desk(office.rig.url, **{"user": signed_in, name: faulty})) as site:
        replies = [site.ask("/"), site.ask("/tasks/t"), site.post(form, "approve")]
    for reply in replies:
        assert reply.status == 500 and f"{name}= raised KeyError" in reply.section("trouble")
        assert "hunter2" not in reply.body and "order-t" not in reply.body
    assert "KeyError: 'hunter2'" in caplog.text and not office.decisions()


def test_a_decision_is_not_said_to_have_changed_nothing_if_may_raises_after_it(office):
    office.awaiting("t")
    site = office.desk(may=lambda user, action, task: not task or task.blocked.reason == "approval")
    reply = site.post(site.get("/inbox").forms[0], "approve")
    assert office.decisions() == [("approve", "ana")] and "may or may not" in reply.section("trouble")


def test_a_fault_of_the_log_that_a_tenants_staff_are_not_told_is_in_the_servers_log(tmp_path, caplog):
    with hosting(desk(f"sqlite:///{tmp_path}/none.db", user=signed_in, scope=lambda user: {"tenant": "a"})) as site:
        reply = site.ask("/")
    assert reply.status == 503 and "none.db" not in reply.body and "server's log" in reply.section("trouble")
    assert "There is no log in" in caplog.text and "workflow db upgrade" in caplog.text


def test_nobody_who_is_not_signed_in_sees_or_decides_anything(office):
    operation = office.unknown("t").blocked.operation_id
    form = office.desk().get("/inbox").forms[0]
    paths = (*SPANNING, "/tasks/t", "/step?task=t&seq=1", f"/operations/{operation}", "/find?q=t", form.action)
    with hosting(desk(office.rig.url, user=lambda request: None, may=anything)) as site:
        replies = [*map(site.ask, paths), site.post(form, "applied", confirmed="applied")]
    assert {reply.status for reply in replies} == {403} and not office.decisions()
    assert not any("order-t" in reply.body or "workflow.db" in reply.body for reply in replies)


def test_a_hosts_own_refusal_keeps_its_status_and_headers(sqlite_url):
    def user(request):
        raise HTTPException(303, headers={"Location": "/login"})

    with hosting(desk(sqlite_url, user=user)) as site:
        assert (site.ask("/").status, site.ask("/").headers["Location"]) == (303, "/login")


@pytest.mark.slow
def test_under_a_prefix_with_async_functions_every_link_stays_inside(office):
    async def user(request):
        await asyncio.sleep(0)
        return "zoë"

    async def may(user, action, task):
        await asyncio.sleep(0)
        return True

    async def scope(user):
        return {"tenant": "acme"}

    office.awaiting("t", tenant="acme")
    office.unknown("u", tenant="acme")
    with mounted(office.rig.url, user=user, may=may, scope=scope) as site:
        pages = all_pages(site, "/shops/a%20b/desk")
        assert site.post(pages["/shops/a%20b/desk/tasks/t"].forms[0], "approve").heading == "Approved by zoë"
    assert office.decisions() == [("approve", "zoë")]


@pytest.mark.parametrize("answer", [None, 1, "yes", ["approve"]])
def test_only_true_allows_and_without_may_a_user_only_views(office, answer):
    office.awaiting("t")
    form = office.desk().get("/inbox").forms[0]
    site = office.desk(may=answer and (lambda user, action, task: action == "view" or answer))
    assert not site.get("/inbox").forms and site.get("/inbox").commands
    assert site.post(form, "approve").status == 403 and not office.decisions()


def test_may_keeps_a_person_from_approving_their_own_request(office):
    office.awaiting("t", by="bo")
    site = office.desk(may=lambda user, action, task: action == "view" or user not in task.requesters)
    form = site.get("/inbox").forms[0]
    assert "asked by bo" in site.get("/inbox").section("needs") and not site.for_user("bo").get("/inbox").forms
    assert (site.for_user("bo").post(form, "approve").status, site.post(form, "approve").status) == (403, 200)


def test_any_undo_needs_the_right_to_undo(office):
    office.run("t", call("refund", order_id="a", cents=5), call("refund", order_id="b", cents=500))
    site = office.desk(may=lambda user, action, task: action != "undo")
    form = site.get("/tasks/t").forms[1]
    assert 'name="undo"' not in site.post(form, "cancel").body
    assert site.decide(form, "cancel", undo="yes").status == 403 and not office.decisions()


@pytest.mark.slow
@pytest.mark.parametrize("by", ["scope", "where", "may"])
def test_nothing_of_another_tenants_tasks_is_seen_or_decided(office, by):
    for tenant in ("acme", "globex"):
        given = {"tenant": tenant, "context": {"shop": tenant}}
        office.awaiting(f"{tenant}-a", **given)
        office.completed(f"{tenant}-c", **given)
        office.failed(f"{tenant}-f", **given)
        theirs = office.unknown(f"{tenant}-u", **given)
    everything = all_pages(office.desk())
    options = {
        "scope": {"scope": lambda user: {"tenant": "acme"}},
        "where": {"scope": lambda user: {"where": {"context.shop": "acme"}}},
        "may": {"may": lambda user, action, task: task is None or task.tenant == "acme"},
    }
    site = office.desk(**options[by])
    pages = all_pages(site)
    hidden = "globex-" if by == "may" else "globex"  # only a scope bounds sums, which name tenants
    assert len(pages) > 10 and not [path for path, page in pages.items() if hidden in page.body]
    assert site.get("/?q=order-globex").listed == site.get("/?tenant=globex").listed == []
    assert "0 found" in site.get("/?q=order-globex").section("tasks")
    operation = theirs.blocked.operation_id
    for path in ("/tasks/globex-a", "/step?task=globex-a&seq=1", f"/operations/{operation}", theirs.blocked.link):
        assert site.ask(path).status == 404
    for id in (theirs.id, operation, theirs.blocked.call_id):
        assert site.ask(f"/find?q={id}").headers["Location"].startswith("/?q=")
    forms = [form for page in everything.values() for form in page.forms if "task=globex" in form.action]
    assert {site.post(form, key, confirmed=key).status for form in forms for key in form.choices} == {404}
    assert not office.decisions()
    if by != "may":
        assert site.get("/inbox").heading == "2 need a person" and "workflow.db" not in pages["/inbox"].body
        metrics = site.get("/metrics").body
        assert 'workflow_tasks{status="blocked"} 2.0' in metrics and "workflow_unknown_operations 1.0" in metrics


def test_an_operation_goes_by_its_own_task(office):
    operation = office.completed("first", context={"team": "a"}).calls[0].operation_id
    office.run("second", call("refund", order_id="order-first", cents=5), context={"team": "b"})
    site = office.desk(scope=lambda user: {"where": {"context.team": user}})
    assert "second" not in site.for_user("a").get(f"/operations/{operation}").section("calls")
    assert site.for_user("b").ask(f"/operations/{operation}").status == 404


@pytest.mark.parametrize(
    "access",
    [{"may": lambda user, action, task: not task or task.id == "given"}, {"scope": lambda _: {"thread": "ours"}}],
)
def test_a_search_does_not_find_what_a_page_withholds(office, access):
    @tool(key="order")
    def pay(order: str) -> str:
        return f"Receipt 9182 for {order}"

    engine = office.rig.open(office.rig.agent(pay, name="payer"))
    engine.run("payer", turns(call("pay", order="A77")), id="hidden")
    replay = engine.run("payer", turns(call("pay", order="A77")), id="given", thread="ours").calls[0]
    site = office.desk(**access)
    assert sorted(office.desk().get("/?q=9182").listed) == ["given", "hidden"]
    assert site.get("/?q=9182").section("tasks") == site.get("/?q=9183").section("tasks")
    assert "given" not in site.get("/tasks.csv?q=9182").body and "given" in site.get("/tasks.csv?q=a77").body
    for text in "a77", "GIV", "ours", replay.call_id:
        assert site.get(f"/?q={text}").listed == ["given"]


def test_whoever_may_only_view_is_told_why_there_is_no_button(office):
    office.awaiting("t")
    assert "You may not decide this" in office.desk(may=None).get("/inbox").body
    assert "You may not decide this" not in office.desk().get("/inbox").body


def test_an_earlier_call_in_a_hidden_task_is_not_shown(office):
    office.lookalike("t")
    needs = office.desk(may=lambda user, action, task: task is None or task.id == "t").get("/inbox").section("needs")
    assert "a task that you may not see" in needs and '{"order_id": "A-7"' not in needs


@pytest.mark.parametrize(
    ("filters", "status"),
    [
        (None, 403),
        ({"tenant": None}, 403),
        ({"status": []}, 403),
        ({"status": iter([])}, 403),
        ({"tenant": ""}, 403),
        ({"tenant": 7}, 500),
        ({"shop": "a"}, 500),
        ("a", 500),
    ],
)
def test_a_scope_that_names_nothing_shows_nothing(office, filters, status):
    office.awaiting("t")
    site = office.desk(scope=lambda user: filters)
    assert {site.ask(path).status for path in (*SPANNING, "/tasks/t")} == {status}


def test_a_user_may_be_given_single_tasks_alone(office):
    link = office.awaiting("t").blocked.link
    site = office.desk(may=lambda user, action, task: task is not None)
    assert {site.ask(path).status for path in SPANNING} == {403}
    assert site.post(site.get(link).forms[0], "approve").heading == "Approved by ana"


def test_a_task_may_leave_the_scope_by_being_decided(office):
    office.awaiting("t")
    site = office.desk(scope=lambda user: {"status": "blocked"})
    assert site.post(site.get("/inbox").forms[0], "approve").heading == "Your decision is stored"


def test_a_list_is_filled_past_the_tasks_that_may_hides(office, monkeypatch):
    monkeypatch.setattr("workflow.ui.pages.inbox.NEEDS_A_PAGE", 2)
    for number in range(9):
        office.awaiting(f"t{number}")
    site = office.desk(may=lambda user, action, task: task is None or task.id in ("t1", "t6", "t8"))
    first = site.get("/inbox")
    assert [page.all('id="need-(t.)') for page in (first, site.get(first.link("Next")))] == [["t1", "t6"], ["t8"]]


def test_a_form_from_another_origin_is_refused(office):
    office.awaiting("t")
    site = office.desk()
    form = site.get("/inbox").forms[0]
    foreign = [{"Origin": origin} for origin in ("https://shop.example", "null", "http://127.0.0.1:1", f"{site.url}.a")]
    foreign += [{"Sec-Fetch-Site": place} for place in ("cross-site", "same-site", "none")]
    assert {site.post(form, "approve", headers).status for headers in foreign} == {403} and not office.decisions()
    behind_a_proxy = {"Origin": "https://staff.example", "Sec-Fetch-Site": "same-origin"}
    assert site.post(form, "approve", behind_a_proxy).status == 200


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--decide", "--by", "ops"]])
def test_the_command_decides_only_when_it_is_told_to(office, options):
    office.awaiting("t")
    form = office.desk().get("/inbox").forms[0]
    process = office.rig.spawn("ui", "--port", 0, "--json", "--db", office.rig.url, *options, stdout=subprocess.PIPE)
    address = urlsplit(json.loads(process.stdout.readline())["url"])
    site = Site(address.port)
    cookie = site.ask(f"/?{address.query}").headers["Set-Cookie"].partition(";")[0]
    assert site.post(form, "approve").status == 403
    assert bool(site.ask("/inbox", Cookie=cookie).forms) == bool(options)
    assert site.ask(form.action, "POST", "choice=approve", Cookie=cookie).status == (303 if options else 403)
    process.send_signal(signal.SIGINT)
    assert (process.wait(), office.decisions()) == (0, [("approve", "ops")] if options else [])
