"""The page in headless Chromium. Its timers run on a clock that the tests move."""

import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.history import only_on, shop_at
from tests.support.waiting import eventually
from tests.ui.serving import serving

pytestmark = only_on("sqlite", "own_history")
MARKUP = '<img src=x onerror="document.title=1"></pre><script>document.title=1</script>'


@pytest.fixture
def site(own_history):
    with serving(own_history.url) as site:
        yield site


@pytest.fixture
def page(browser, site):
    """Fails a test in which a script broke, the policy was violated or another server was asked."""
    troubles = []
    with browser.new_context(base_url=site.url, permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.clock.install()
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: "Content Security" in message.text and troubles.append(message.text))
        page.on("request", lambda request: request.url.startswith(site.url) or troubles.append(request.url))
        yield page
    assert not troubles


def submit(history, *ids):
    with shop_at(history.url) as shop:
        for id in ids:
            shop.engine.submit("support", "Later", id=id)


def until_shown(page, selector, text):
    eventually(lambda: page.clock.run_for(2000) or text in page.text_content(selector))


@pytest.mark.slow
def test_it_follows_new_work_and_keeps_the_readers_place_and_typing(page, own_history):
    page.goto("/")
    page.locator("[name=tenant]").press_sequentially("glo")
    page.evaluate("document.getElementById('tasks').scrollIntoView()")
    place, scrolled = page.locator("#tasks").bounding_box()["y"], page.evaluate("scrollY")
    with shop_at(own_history.url) as shop:
        shop.run("newcomer", "awaiting", tenant="globex")
    until_shown(page, "#needs", "newcomer")
    assert page.title().startswith("(5)")
    assert page.evaluate("scrollY") > scrolled
    assert page.locator("#tasks").bounding_box()["y"] == pytest.approx(place, abs=1)
    page.keyboard.type("bex\n")
    expect(page.locator("#total")).to_contain_text("2 found")


@pytest.mark.slow
def test_it_says_when_it_is_stale_and_recovers(page, tmp_path):
    page.goto("/tasks/refund")
    moved = (tmp_path / "workflow.db").rename(tmp_path / "moved")
    until_shown(page, "#stale", "This is the log as of")
    assert page.text_content("#follow") == "Stale"
    assert "receipt-42" in page.text_content("#calls")
    moved.rename(tmp_path / "workflow.db")
    eventually(lambda: page.clock.run_for(2000) or page.is_hidden("#stale"))
    assert page.text_content("#follow") == "Live"
    page.click("#follow")
    expect(page.locator("#stale")).to_contain_text("Updates are paused")


@pytest.mark.slow
def test_it_says_when_the_hosts_login_has_run_out(page):
    page.goto("/tasks/refund")
    page.route("**/tasks/refund", lambda route: route.fulfill(status=303, headers={"Location": "/inbox"}))
    until_shown(page, "#stale", "signed out")
    assert "receipt-42" in page.text_content("main")


@pytest.mark.slow
def test_a_command_is_copied_as_shown(page, site):
    page.goto("/tasks/awaiting")
    page.locator("#needs summary").click()
    page.get_by_label("Copy: To approve").click()
    eventually(lambda: page.evaluate("navigator.clipboard.readText()"))
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.startswith("workflow approve awaiting --call ") and copied in site.get("/inbox").commands


@pytest.mark.slow
def test_what_is_typed_into_a_card_reaches_the_shell_whole_and_outlasts_updates(page, own_history):
    page.goto("/inbox")
    card, reason = page.locator("[id^=need-unknown]"), 'It\'s $(in) the `ledger` \\ "twice"!'
    card.locator("summary").click()
    card.get_by_label("Result").fill('{"id": "re_1"}')
    card.get_by_label("Reason").fill(reason)
    page.locator("header input").click()
    with shop_at(own_history.url) as shop:
        shop.run("newcomer", "awaiting", tenant="globex")
    until_shown(page, "#needs", "newcomer")
    script = f'workflow() {{ printf "%s\\0" "$@"; }}; {card.locator("code").first.text_content()}'
    words = subprocess.check_output(["bash", "-c", script], text=True).split("\0")
    assert (words[words.index("--applied") + 1], words[words.index("--reason") + 1]) == ('{"id": "re_1"}', reason)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["pointer", "keyboard"])
def test_the_row_that_is_aimed_at_is_the_one_that_opens(page, own_history, by):
    page.goto("/")
    link = page.locator("#row-denied a")
    if by == "pointer":
        link.hover()
    else:
        page.keyboard.press("Tab")
        link.focus()
    submit(own_history, *map(str, range(60)))
    own_history.output("cancel", "awaiting", "--by", "ops")
    until_shown(page, "#count-queued", "61")
    assert page.text_content("#follow") == "Held"
    if by == "pointer":
        page.mouse.down()
        page.mouse.up()
    else:
        page.keyboard.press("Enter")
    expect(page.locator("h1 .id")).to_have_text("denied")


@pytest.mark.slow
def test_unfolded_commands_stay_so_when_the_cards_above_them_go(page, own_history):
    page.goto("/inbox")
    page.locator("[id^=need-hosted-lost] summary").click()
    page.mouse.move(0, 0)
    operation = own_history.value("SELECT operation_id FROM workflow_audit_operations WHERE task_id = 'unknown'")
    own_history.output("resolve", operation, "--applied", "{}", "--by", "ops")
    eventually(lambda: page.clock.run_for(2000) or not page.locator("[id^=need-unknown]").count())
    is_open = page.eval_on_selector_all(
        ".need", "all => all.map(a => [a.id.slice(5, 11), !!a.querySelector('[open]')])"
    )
    assert dict(is_open) == {"hosted": True, "awaiti": False, "cancel": False}


@pytest.mark.slow
def test_back_and_clear_leave_the_boxes_as_the_list_is_filtered(page):
    page.goto("/")
    page.fill("[name=tenant]", "typed")
    page.click("#clear")
    assert page.input_value("[name=tenant]") == ""
    page.fill("[name=tenant]", "globex")
    page.select_option("[name=status]", "completed")
    page.click("text=Filter")
    expect(page.locator("#total")).to_contain_text("1 found")
    page.go_back()
    expect(page.locator("#total")).to_contain_text("25 found")
    assert (page.input_value("[name=tenant]"), page.input_value("[name=status]")) == ("", "")


@pytest.mark.slow
def test_hebrew_around_a_latin_id_reads_from_the_right(page, own_history):
    with shop_at(own_history.url) as shop:
        shop.engine.submit("support", "החזר A123 בבקשה" + " תודה" * 50, id="hebrew")
    lefts = """element => ["החזר", "A123", "בבקשה"].map(word => {
        const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), range = new Range();
        while (!texts.nextNode().data.includes(word));
        range.setStart(texts.currentNode, texts.currentNode.data.indexOf(word));
        range.setEnd(texts.currentNode, range.startOffset + word.length);
        return range.getBoundingClientRect().left;
    })"""
    for path, place in (("/", "#row-hebrew .wide"), ("/tasks/hebrew", "#exchange pre"), ("/tasks/hebrew", "#step-1")):
        page.goto(path)
        first, second, third = page.eval_on_selector(place, lefts)
        box = page.locator(place).bounding_box()
        assert box["x"] + box["width"] > first > second > third, place


@pytest.mark.slow
def test_any_task_id_opens_and_markup_stays_text(page, own_history):
    ids = ["..", ".", "a/../b/", "/退款 100%25 ?x=1#y\\", MARKUP]
    with shop_at(own_history.url) as shop:
        for id in ids:
            shop.engine.submit("support", MARKUP, id=id, tenant=MARKUP)
    page.goto("/")
    links = dict(page.eval_on_selector_all("#tasks a.id", "links => links.map(a => [a.textContent, a.href])"))
    assert page.locator("main img, main script").count() == 0
    for id in ids:
        page.goto(links[id])
        assert page.text_content("h1 .id") == id
    assert page.text_content("#exchange pre") == MARKUP
    assert page.locator("main img, main script").count() == 0


@pytest.mark.slow
def test_no_option_is_broken_over_two_lines(page):
    page.goto("/tasks/unknown")
    page.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
    lines_of_each_option = """codes => codes.flatMap(code => {
        const found = [], texts = document.createTreeWalker(code, NodeFilter.SHOW_TEXT), range = new Range();
        while (texts.nextNode()) for (const option of texts.currentNode.data.matchAll(/--\\S+/g)) {
            range.setStart(texts.currentNode, option.index);
            range.setEnd(texts.currentNode, option.index + option[0].length);
            found.push(range.getClientRects().length);
        }
        return found;
    })"""
    for width in range(320, 900, 20):
        page.set_viewport_size({"width": width, "height": 800})
        assert set(page.eval_on_selector_all(".command code", lines_of_each_option)) == {1}, width


@pytest.mark.slow
def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    page.set_viewport_size({"width": 390, "height": 800})
    overflowing = "[...document.querySelectorAll('html, .card')].filter(e => e.scrollWidth > e.clientWidth).length"
    for path in ("/", "/tasks/lied", "/tasks/odd", "/tasks/unknown"):
        page.goto(path)
        assert page.evaluate(overflowing) == 0, path
    page.click("text=See the operation")
    expect(page.locator("#attempts td").first).to_have_css("padding-left", "0px")
    expect(page.locator("#attempts")).to_contain_text("exception")
    assert page.evaluate(overflowing) == 0
    red = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    assert page.evaluate(red) > 200
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(red) < 50
