"""Each decision in headless Chromium, on a desk under a prefix."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from tests.support.waiting import eventually
from tests.ui.serving import hosting
from workflow.testing import call

pytestmark = pytest.mark.slow
OVERFLOWING = "[...document.querySelectorAll('html, .card')].filter(e => e.scrollWidth > e.clientWidth).length"


@pytest.fixture
def site(office):
    return office.desk(prefix="/desk")


@pytest.fixture
def visit(browser, site):
    """Opens a page as a person. A test fails if a script broke or the policy was violated."""
    troubles = []
    with ExitStack() as contexts:

        def visit(path, user="ana", **options):
            context = contexts.enter_context(browser.new_context(**options))
            context.add_cookies([{"name": "user", "value": user, "url": site.url}])
            page = context.new_page()
            page.on("pageerror", lambda error: troubles.append(error))
            page.on("console", lambda message: "Content Security" in message.text and troubles.append(message.text))
            page.goto(f"{site.url}/desk{path}")
            return page

        yield visit
    assert not troubles


def press(page, name):
    page.get_by_role("button", name=name).first.click()


def confirm(page, name):
    expect(page.locator("h1")).to_have_text("Are you sure?")
    page.get_by_label("I am sure").check()
    press(page, name)


def says(page, heading):
    expect(page.locator("h1")).to_have_text(heading)


@pytest.mark.parametrize("script", [True, False])
def test_an_edit_and_a_denial(office, visit, script):
    office.awaiting("a")
    office.awaiting("b")
    page = visit("/inbox", java_script_enabled=script)
    page.get_by_text("Change the arguments").first.click()
    page.get_by_label("cents").first.fill("120")
    press(page, "Approve")
    says(page, "Approved by ana")
    page.get_by_text("Go to the inbox").click()
    page.get_by_text("Give a reason").click()
    page.get_by_label("If you deny it").fill("Too much")
    page.keyboard.press("Enter")  # which must not press Approve
    press(page, "Deny")
    says(page, "Denied by ana")
    office.engine.resume()
    assert office.paid == [("order-a", 120)] and "Too much" in str(office.engine.get("b").calls[0].envelope)


@pytest.mark.parametrize(("drop", "name"), [("after", "It happened"), ("before", "try again"), ("before", "give up")])
def test_each_verdict_needs_a_tick(office, visit, drop, name):
    office.unknown("t", drop)
    page = visit("/inbox")
    press(page, name)
    says(page, "Are you sure?")
    press(page, name)
    assert not office.decisions()
    confirm(page, name)
    says(page, "Resolved by ana")
    office.engine.resume()
    assert len(office.paid) == (name != "give up")


def test_a_retry_a_cancellation_and_an_undo(office, visit):
    office.failed("failed")
    office.completed("done")
    office.run("half", call("refund", order_id="first", cents=5), call("refund", order_id="second", cents=500))
    press(page := visit("/tasks/failed"), "Retry")
    says(page, "Queued again by ana")
    press(page := visit("/tasks/done"), "Undo")
    confirm(page, "Undo")
    says(page, "Undo asked for by ana")
    press(page := visit("/tasks/half"), "Cancel")
    page.get_by_label("Also undo").check()
    confirm(page, "Cancel")
    says(page, "Cancelled by ana")
    office.engine.resume()
    assert sorted(office.returned) == ["first", "order-done"]


@pytest.mark.parametrize("script", [True, False])
@pytest.mark.parametrize("is_slow", [False, True])
def test_a_double_click_decides_one_call(office, visit, script, is_slow):
    office.awaiting("a")
    office.awaiting("b")
    page = visit("/inbox", java_script_enabled=script)
    box = page.get_by_role("button", name="Approve").first.bounding_box()
    place = box["x"] + 10, box["y"] + 10
    if is_slow:  # the answer to the first click is there before the second
        page.mouse.click(*place)
        says(page, "Approved by ana")
        page.mouse.click(*place)
    else:
        page.mouse.dblclick(*place, delay=10)
        expect(page.locator("#decided")).to_contain_text("Approved by ana")
    office.engine.resume()
    assert (office.paid, office.decisions()) == ([("order-a", 500)], [("approve", "ana")])


def test_the_second_click_of_one_that_opened_the_page_presses_nothing(office, visit):
    office.awaiting("t")
    page = visit("/inbox")
    page.get_by_role("button", name="Approve").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    press(page, "Deny")
    says(page, "Denied by ana")


def test_the_second_of_two_people_is_told_who_was_first(office, visit):
    office.awaiting("t")
    ana, bo = visit("/inbox"), visit("/tasks/t", "bo")
    press(ana, "Approve")
    says(ana, "Approved by ana")
    press(bo, "Deny")
    says(bo, "Nothing was changed: ana was first")
    assert office.decisions() == [("approve", "ana")]


def test_an_open_card_never_turns_into_the_next_call(office, visit):
    office.run("t", call("refund", order_id="a", cents=500), call("refund", order_id="b", cents=90_000))
    page = visit("/tasks/t")
    office.engine.approve("t", by="bo")
    office.engine.resume()
    expect(page.locator("#stale")).to_contain_text("Reload the page")
    assert "90000" not in page.text_content("#needs")
    press(page, "Approve")
    says(page, "Nothing was changed: bo was first")
    office.engine.resume()
    assert office.paid == [("a", 500)]


def test_a_card_with_no_buttons_does_not_move_those_below_it(office, browser):
    for id in "abc":
        office.awaiting(id)
    site = office.desk(may=lambda user, action, task: action == "view" or task.id != "a")
    with browser.new_context(has_touch=True) as context:
        page = context.new_page()
        page.goto(f"{site.url}/inbox")
        button = page.get_by_role("button", name="Approve").first
        place = button.bounding_box()
        office.engine.deny("a", by="bo")
        expect(page).to_have_title("(2) Inbox · workflow")
        assert button.bounding_box() == place
        expect(page.locator("#stale")).to_contain_text("Reload the page")


def test_an_empty_inbox_fills_by_itself(office, visit):
    page = visit("/inbox")
    office.awaiting("t")
    eventually(lambda: page.locator("#needs form:not([inert])").count())
    press(page, "Approve")
    says(page, "Approved by ana")


def test_another_sites_form_is_refused_though_the_browser_sends_the_cookie(office, site, visit):
    office.awaiting("t")
    action = site.url + site.get("/desk/inbox").forms[0].action
    trap = HTMLResponse(f'<form method="post" action="{action}"><button name="choice" value="approve">Win</button>')
    with hosting(trap) as other:
        page = visit("/")
        page.goto(other.url)
        press(page, "Win")
        says(page, "Not allowed")
    assert not office.decisions()


def test_every_step_of_a_decision_fits_a_phone(office, visit):
    office.run("a", call("refund", order_id="x" * 200, cents=500))
    office.unknown("u")
    office.lookalike("l")
    page = visit("/inbox", viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True)
    page.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
    assert page.evaluate(OVERFLOWING) == 0
    assert min(page.eval_on_selector_all(".buttons button", "all => all.map(each => each.offsetHeight)")) >= 40
    page.get_by_role("button", name="It happened").first.tap()
    says(page, "Are you sure?")
    assert page.evaluate(OVERFLOWING) == 0
    confirm(page, "It happened")
    says(page, "Resolved by ana")
    assert page.evaluate(OVERFLOWING) == 0
