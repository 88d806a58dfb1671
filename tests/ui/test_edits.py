"""The form in which an approver changes a call's arguments."""

from decimal import Decimal

import pytest
from pydantic import BaseModel

from tests.support.rig import turns
from tests.ui.serving import anything, serving
from workflow import Blocked, DecisionRefused, Ledger, tool
from workflow.testing import call, raw_call

IBAN, PIN = "DE89370400440532013000", "pin-7391"
NOTE = "\nFirst line\r\n\u202esecond, to " + "x" * 90


class Payee(BaseModel):
    name: str
    iban: str


ASKED = {
    "payees": [{"name": "Müller", "iban": IBAN}, {"name": "<b>", "iban": IBAN}],
    "cents": 500,
    "note": NOTE,
    "urgent": False,
    "tags": ["a"],
    "due": None,
    "pin": PIN,
    "memo": f"Pay {IBAN} today",
}


@pytest.fixture
def sent():
    return []


@pytest.fixture
def engine(rig, sent):
    @tool(approval=True, scope="call", sensitive=("iban", "pin"))
    def pay(
        payees: list[Payee], cents: int, note: str, urgent: bool, tags: list[str], due: str | None, pin: str, memo: str
    ) -> str:
        sent.append(dict(zip(ASKED, ([*map(dict, payees)], cents, note, urgent, tags, due, pin, memo), strict=True)))
        return "sent"

    engine = rig.engine(pay)
    engine.run("clerk", turns(call("pay", **ASKED)), id="t")
    return engine


@pytest.fixture
def site(rig, engine):
    with serving(rig.url, may=anything, clock=rig.clock) as site:
        yield site


def test_a_form_that_is_sent_untouched_edits_nothing(site, engine, sent):
    site.post(site.get("/inbox").forms[0], "approve")
    engine.resume()
    assert sent == [ASKED] and "call_edited" not in [entry.step.kind for entry in engine.timeline("t").entries]


def test_an_edit_changes_what_was_typed_and_leaves_what_is_hidden(site, engine, sent):
    inbox = site.get("/inbox")
    assert {name for name in inbox.forms[0].fields if name.startswith("value")} == {
        *("value-0-0-0", "value-0-1-0"),
        *("value-1", "value-2", "value-3", "value-4", "value-5"),
    }
    typed = {"value-0-1-0": "Öztürk", "value-1": " 250 ", "value-3": "true", "value-4": "[]", "value-5": '"May"'}
    done = site.post(inbox.forms[0], "approve", **typed)
    engine.resume()
    payees = [ASKED["payees"][0], {"name": "Öztürk", "iban": IBAN}]
    assert sent == [ASKED | {"payees": payees, "cents": 250, "urgent": True, "tags": [], "due": "May"}]
    assert "Approved with changes" in done.section("decided") and "cents 250" in done.section("decided")
    steps = [site.ask(f"/step?task=t&seq={seq}") for seq in range(1, engine.get("t").state.seq + 1)]
    for page in (inbox, done, site.get("/tasks/t"), site.get("/"), *steps):
        assert IBAN not in page.body and PIN not in page.body


def test_an_edit_keeps_the_characters_that_the_page_spells_out(site, engine, sent):
    form = site.get("/inbox").forms[0]
    site.post(form, "approve", **{"value-2": form.fields["value-2"].replace("First", "Last")})
    engine.resume()
    assert sent == [ASKED | {"note": NOTE.replace("First", "Last")}]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("value-1", "12,50", "cents must be a number in digits"),
        ("value-1", "", "cents must be a number in digits"),
        ("value-1", "1.000", "could mean a fraction or thousands"),
        ("value-1", "1e-99999999999999999999", "more digits"),
        ("value-4", "a, b", "tags is not JSON"),
        ("value-6", PIN, "cannot be changed"),
        ("value-2", '"***"', "only stands for a value"),
    ],
)
def test_a_bad_edit_comes_back_as_it_was_typed(site, engine, name, text, cause):
    refused = site.post(site.get("/inbox").forms[0], "approve", **{name: text, "value-0-0-0": "Kept"})
    assert refused.status in (400, 409) and cause in refused.section("needs") and PIN not in refused.body
    assert refused.forms[0].fields["value-0-0-0"] == "Kept" and engine.get("t").status == "blocked"


def test_an_edit_that_does_not_fit_the_tool_is_asked_about_again(site, engine, sent):
    site.post(site.get("/inbox").forms[0], "approve", **{"value-1": "2.5"})
    engine.resume()
    again = site.get("/inbox")
    assert "do not fit pay" in again.section("needs") and not sent
    site.post(again.forms[0], "approve", **{"value-1": "25"})
    engine.resume()
    assert sent == [ASKED | {"cents": 25}]


def test_an_edit_needs_its_own_right(rig, site, engine, sent):
    with serving(rig.url, may=lambda user, action, task: action != "edit", clock=rig.clock) as limited:
        full = site.get("/inbox").forms[0]
        assert set(limited.get("/inbox").forms[0].fields) == {"reason", "message"}
        assert limited.post(full, "approve", **{"value-1": "90000"}).status == 403
        assert limited.post(full, "approve").heading == "Approved by ana"
    engine.resume()
    assert sent == [ASKED]


def test_a_ledgers_call_cannot_be_edited_since_its_caller_would_not_know(office):
    asked = {"order_id": "a", "cents": 500}
    with Ledger(office.tools, office.rig.url, clock=office.rig.clock) as ledger:
        with pytest.raises(Blocked):
            ledger.call(office.tools[0], asked, id="t")
        with pytest.raises(DecisionRefused, match="its caller would go on"):
            office.engine.approve("t", arguments={"order_id": "b"})
        site = office.desk()
        (form,) = site.get("/inbox").forms
        assert set(form.fields) == {"reason", "message"}
        site.post(form, "approve")
        ledger.call(office.tools[0], asked, id="t")
    assert office.paid == [("a", 500)]


def test_the_engines_undo_cannot_be_edited_into_that_of_something_else(rig):
    returned = []

    @tool(key="order_id")
    def refund(order_id: str) -> None: ...

    @tool(undoes=refund, approval=True)
    def take_back(order_id: str) -> None:
        returned.append(order_id)

    engine = rig.engine(refund, take_back)
    engine.run("clerk", turns(call("refund", order_id="a")), id="t")
    undo = engine.wait(engine.undo("t").id)
    with serving(rig.url, may=anything, clock=rig.clock) as site:
        (form,) = site.get("/inbox").forms
        refused = site.post(form, "approve", **{"value-0": "b"})
        engine.resume()
        assert (refused.status, returned, site.get("/tasks/t").heading) == (403, [], "t completed being undone")
        site.post(form, "approve")
    assert (engine.wait(undo.id).status, returned) == ("completed", ["a"])


def test_an_edit_rounds_no_number(rig):
    sent = []

    @tool(approval=True, scope="call")
    def pay(coins: Decimal, memo: str) -> None:
        sent.append(str(coins))

    engine = rig.engine(pay)
    for id, coins in (("long", "1.123456789012345678"), ("short", "1200.0")):
        engine.run("clerk", turns(raw_call("pay", f'{{"coins": {coins}, "memo": "x"}}')), id=id)
    with pytest.raises(DecisionRefused, match="more digits"):
        engine.approve("long", arguments={"memo": "y"})
    with serving(rig.url, may=anything, clock=rig.clock) as site:
        long, short = (site.get(f"/tasks/{id}").forms[0] for id in ("long", "short"))
        for typed, cause in (("1.123456789012345678", "more digits"), ("1.000", "fraction or thousands")):
            assert cause in site.post(short, "approve", **{"value-0": typed}).section("needs")
        site.post(long, "approve")
    engine.resume()
    assert sent == ["1.123456789012345678"]
