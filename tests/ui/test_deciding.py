"""Decisions from the desk, as plain POSTs with no script."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.payments import REFUND, Payments
from tests.support.rig import codes, turns
from tests.ui.serving import Form, anything, serving
from workflow import procedure
from workflow.testing import call


def form_of(site, id):
    return site.get(f"/tasks/{id}").forms[0]


def test_an_approval_is_logged_under_the_users_name_and_pays_once(office):
    office.awaiting("t")
    site = office.desk(prefix="/staff/desk")
    form = site.get("/staff/desk/inbox").forms[0]
    done = site.for_user("bo").post(form, "approve", reason="Rang the customer")
    assert (done.heading, done.forms) == ("Approved by bo", []) and "Rang the customer" in done.section("decided")
    again, other = site.for_user("bo").post(form, "approve"), site.post(form, "deny")
    assert (again.status, again.heading) == (409, "You have already decided this")
    assert (other.status, other.heading) == (409, "Nothing was changed: bo was first")
    office.engine.resume()
    assert (office.paid, office.decisions()) == ([("order-t", 500)], [("approve", "bo")])


def test_a_denial_tells_the_model_its_message_and_not_its_reason(office):
    office.awaiting("t")
    site = office.desk()
    site.post(form_of(site, "t"), "deny", message="Ask for the receipt", reason="Looks like fraud")
    office.engine.resume()
    told = str(office.engine.get("t").calls[0].envelope)
    assert "Ask for the receipt" in told and "fraud" not in told and not office.paid


def test_a_form_never_decides_the_tasks_next_call(office):
    office.run("t", call("refund", order_id="a", cents=500), call("refund", order_id="b", cents=900))
    site = office.desk()
    form, link = form_of(site, "t"), office.engine.get("t").blocked.link
    assert site.get(link).forms == [form]
    site.post(form, "approve")
    office.engine.resume()
    assert site.post(form, "approve").status == 409
    assert (site.get(link).heading, site.get(link).forms) == ("Approved by ana", [])
    assert site.post(Form(office.engine.get("t").blocked.link, {}, []), "approve").status == 400
    office.engine.resume()
    assert office.paid == [("a", 500)]


def test_of_many_people_at_once_one_decides_and_the_others_are_told_who(office):
    office.awaiting("t")
    site = office.desk()
    form, votes = form_of(site, "t"), dict(zip("abcdef", ["approve", "deny"] * 3, strict=True))
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda name: site.for_user(name).post(form, votes[name]), votes))
    ((action, first),) = office.decisions()
    assert action == votes[first]
    assert [reply.heading for reply in replies if reply.status != 200] == [
        f"Nothing was changed: {first} was first"
    ] * 5


@pytest.mark.parametrize(
    ("drop", "verdict", "told"),
    [("after", "applied", "ok"), ("before", "not_applied", "ok"), ("before", "failed", None)],
)
def test_a_verdict_is_asked_for_once_more_and_holds_for_one_attempt(office, drop, verdict, told):
    office.unknown("t", drop)
    site = office.desk()
    form = form_of(site, "t")
    assert form.choices == ["applied", "not_applied", "failed"]
    asked = site.post(form, verdict)
    assert "First look for this operation" in asked.section("needs") and "order-t" in asked.section("needs")
    assert site.post(asked.forms[0], verdict).heading == "Are you sure?" and not office.decisions()
    assert site.post(asked.forms[0], verdict, confirmed=verdict).heading == "Resolved by ana"
    assert site.for_user("bo").decide(form, "not_applied").heading == "Nothing was changed: ana was first"
    office.engine.resume()
    assert (codes(office.engine.get("t")) == ["ok"], len(office.paid)) == (bool(told), int(bool(told)))


def test_a_verdict_on_one_attempt_is_not_taken_for_the_next(office):
    office.unknown("t", "before")
    site = office.desk()
    form = form_of(site, "t")
    site.decide(form, "not_applied")
    office.drops.append("after")
    office.engine.resume()
    office.rig.clock.advance(1000)
    assert site.post(form, "not_applied", confirmed="not_applied").status == 409
    assert "attempt 2" in site.get("/inbox").section("needs")
    office.engine.resume()
    assert office.paid == [("order-t", 5)]


def test_a_result_that_is_not_json_comes_back_to_be_mended(office):
    office.unknown("t")
    site = office.desk()
    for result, status in (("re_1", 400), ("false", 409)):
        refused = site.decide(form_of(site, "t"), "applied", result=result)
        assert (refused.status, refused.forms[0].fields["result"]) == (status, result)
    site.post(refused.forms[0], "applied", confirmed="applied", result='{"id": "re_1"}')
    office.engine.resume()
    assert office.engine.get("t").calls[0].envelope["data"] == {"id": "re_1"}


def test_while_an_effect_may_still_land_it_cannot_be_ruled_out(office):
    office.drops.append("before")
    office.run("t", call("refund", order_id="a", cents=5))
    site = office.desk()
    page = site.get("/inbox")
    assert page.forms[0].choices == ["applied"] and len(page.commands) == 1 and 'class="text warning"' in page.body
    assert site.post(page.forms[0], "not_applied", confirmed="not_applied").status == 409
    assert not office.decisions()


def test_what_a_cancelled_task_left_unknown_is_in_the_inbox(office):
    office.unknown("t")
    office.engine.cancel("t", by="ops")
    site = office.desk()
    (form,) = site.get("/inbox?kind=ended").forms
    assert form.choices == ["applied", "failed"]
    assert site.decide(form, "applied").heading == "Resolved by ana"
    assert site.get("/inbox").heading == "Nothing is blocked"


def test_a_lookalike_is_run_only_after_a_second_question(office):
    office.lookalike("t")
    site = office.desk()
    asked = site.post(form_of(site, "t"), "approve")
    assert '"A-7"' in asked.section("needs") and "First compare" in asked.section("needs") and not office.decisions()
    site.post(asked.forms[0], "approve", confirmed="approve")
    office.engine.resume()
    assert office.paid == [("A-7", 5), ("a-7 ", 5)]


def test_a_retry_holds_for_the_failure_that_it_showed(office):
    office.failed("t")
    site = office.desk()
    form = form_of(site, "t")
    assert (form.choices, site.post(form, "retry").heading) == (["retry"], "Queued again by ana")
    office.engine.resume()
    assert site.post(form, "retry").status == 409 and office.decisions() == [("retry", "ana")]


def test_an_undo_form_starts_one_undo_even_after_that_has_ended(office):
    office.completed("t")
    site = office.desk()
    form = form_of(site, "t")
    assert "order-t" in site.post(form, "undo").section("needs")
    assert "Its undo" in site.decide(form, "undo").section("decided")
    assert not site.get("/tasks/t").forms
    office.engine.resume()
    assert site.decide(form, "undo").status == 409
    assert (office.returned, office.decisions()) == (["order-t"], [("undo", "ana")])


def test_a_cancellation_can_undo_too_and_is_stale_once_someone_has_approved(office):
    for id in ("t", "u"):
        office.run(id, call("refund", order_id=f"{id}-1", cents=5), call("refund", order_id=f"{id}-2", cents=500))
    site = office.desk()
    forms = {id: site.get(f"/tasks/{id}").forms[1] for id in ("t", "u")}
    assert site.decide(forms["t"], "cancel", undo="yes").heading == "Cancelled by ana"
    office.engine.approve("u", by="bo")
    assert site.decide(forms["u"], "cancel", undo="yes").heading == "Nothing was changed: bo was first"
    office.engine.resume()
    assert (office.returned, office.engine.get("u").status) == (["t-1"], "completed")


def test_a_task_that_has_only_run_on_can_still_be_cancelled(office):
    office.engine.submit("clerk", turns(call("refund", order_id="a", cents=500)), id="t")
    site = office.desk()
    form = form_of(site, "t")
    office.engine.resume(["t"])
    assert site.decide(form, "cancel").heading == "Cancelled by ana"
    assert site.decide(form, "cancel").status == 409


def test_an_approval_whose_time_has_run_out_is_not_offered(rig):
    rig.run([Payments().tool(approval=True, approval_timeout=600)], REFUND, id="t")
    with serving(rig.url, may=anything, clock=rig.clock) as site:
        (form,) = site.get("/inbox").forms
        rig.clock.advance(601)
        assert not site.get("/inbox").forms and "has run out" in site.post(form, "approve").section("needs")


def test_a_procedures_call_can_be_approved_and_not_edited(office):
    @procedure(tools=office.tools)
    def pay(call, order_id: str) -> dict:
        return call(office.tools[0], order_id=order_id, cents=500)

    engine = office.rig.open(pay)
    engine.run(pay, {"order_id": "a"}, id="t")
    site = office.desk()
    form = form_of(site, "t")
    assert set(form.fields) == {"reason", "message"}
    assert site.post(form, "approve", **{"value-1": "9"}).status == 403
    site.post(form, "approve")
    engine.resume()
    assert office.paid == [("a", 500)]


def test_the_inbox_shows_each_order_and_amount_in_pages(office, monkeypatch):
    monkeypatch.setattr("workflow.ui.pages.inbox.NEEDS_A_PAGE", 4)
    for number in range(9):
        office.awaiting(f"t{number}", cents=1000 + number)
    site = office.desk()
    pages = [site.get("/inbox")]
    while link := pages[-1].link("Next"):
        pages.append(site.get(link))
    shown = " ".join(page.section("needs") for page in pages)
    assert [len(page.forms) for page in pages] == [4, 4, 1]
    assert all(f"order_id order-t{number} cents {1000 + number}" in shown for number in range(9))


def test_a_bad_form_is_refused_with_its_cause(office):
    office.awaiting("t")
    site = office.desk()
    form = form_of(site, "t")
    assert site.post(form, "explode").status == site.post(form, "approve", reason="x" * 2001).status == 400
    assert site.ask(form.action, "POST", b"choice=approve&reason=%ff").status == 400
    assert site.post(form, "approve", reason="x" * 2_000_000).status == 413
    assert site.get(f"{form.action}&choice=approve").forms and not office.decisions()
