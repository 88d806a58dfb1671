"""Wherever a call is shown, the arguments are those that ran, and not those that an approver replaced."""

import json

import pytest

from tests.support.history import manual_sql
from tests.support.rig import turns
from tests.ui.serving import serving
from workflow import tool
from workflow.testing import call

CARD = "4242-4242-4242"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def engine(rig, paid):
    @tool(key="order", approval=True, sensitive="card", on_repeat="ask")
    def refund(order: str, cents: int, card: str) -> str:
        """Refund an order."""
        paid.append(cents)
        if order == "lost":
            raise ConnectionError
        return "refunded"

    return rig.engine(refund)


def ask(engine, order="42", cents=25000, id="t"):
    return engine.run("clerk", turns(call("refund", order=order, cents=cents, card=CARD)), id=id)


def cents(rig, query):
    return [json.loads(each)["cents"] for each in rig.column(query)]


def test_the_views_and_commands_name_the_amount_that_was_paid(rig, engine, paid):
    ask(engine)
    said = rig.output("approve", "t", "--arguments", '{"cents": 5000}', "--by", "ann")
    (made,) = engine.wait("t").calls
    assert (paid, made.arguments["cents"]) == ([5000], 5000)
    assert '"cents":5000' in said and "25000" not in said

    for view in "calls", "operations", "attempts":
        (shown,) = rig.column(f"SELECT final_arguments FROM workflow_audit_{view}")
        assert json.loads(shown) == {"order": "42", "cents": 5000, "card": "***"}
    assert cents(rig, "SELECT arguments FROM workflow_audit_calls") == [25000]
    by_operation = f"SELECT arguments FROM workflow_audit_decisions WHERE operation_id = '{made.operation_id}'"
    assert cents(rig, by_operation) == cents(rig, "SELECT arguments FROM workflow_audit_decisions") == [5000]
    answers = [repr(rig.query(sql)) for sql in manual_sql("Ten questions")]
    assert [('"cents":5000' in each, "25000" in each) for each in (answers[1], answers[3])] == [(True, False)] * 2
    assert '"cents":5000' in rig.output("show", "t").partition("\nOperations\n")[2]
    assert engine.verify() == []


def test_each_approval_shows_the_arguments_as_they_then_stood(rig, engine, paid):
    ask(engine)
    for amount in "much", 4000:
        engine.approve("t", arguments={"cents": amount})
        task = engine.wait("t")
    rows = rig.query("SELECT arguments, operation_id FROM workflow_audit_decisions")
    assert {json.loads(arguments)["cents"]: id for arguments, id in rows} == {
        "much": None,
        4000: task.calls[0].operation_id,
    }
    assert (len(rows), paid) == (2, [4000])


def test_the_approval_of_a_repeat_names_the_new_operation(rig, engine, paid):
    for id, amount in ("first", 1), ("again", 2):
        task = ask(engine, cents=amount, id=id)
        while task.blocked:
            engine.approve(id)
            task = engine.wait(id)
    named = rig.column("SELECT operation_id FROM workflow_audit_decisions WHERE task_id = 'again'")
    assert (paid, set(named)) == ([1, 2], {task.calls[0].operation_id})


@pytest.mark.slow
def test_whoever_must_resolve_it_is_shown_the_amount_to_look_for(rig, engine):
    ask(engine, "lost")
    engine.approve("t", arguments={"cents": 5000})
    operation_id = engine.wait("t").blocked.operation_id
    assert [json.loads(row["arguments"])["cents"] for row in engine.audit("unsettled")] == [5000]
    with serving(rig.url) as site:
        task, operation = site.get("/tasks/t"), site.get(f"/operations/{operation_id}")
        for text in operation.section("summary"), site.get("/").body.partition('id="tasks"')[0]:
            assert "5000" in text.replace("25000", "") and "25000" not in text
        for page in task, operation:
            final, _, asked = page.section("calls").partition("Before they were edited")
            assert ("5000" in final, "25000" in final, "25000" in asked) == (True, False, True)
        assert site.get("/?q=%22cents%22:5000").listed == ["t"]
