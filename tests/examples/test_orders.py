import pytest

from tests.support.sql import query
from workflow import Engine, ToolContext
from workflow.examples import orders
from workflow.examples.payments import Order, Payments, Refund
from workflow.testing import SettableClock, call, say

KETTLE = {"order_id": "A123", "item": "kettle", "cents": 4200}
REFUND = call("refund", order_id="A123", cents=4200)
AFTERWARDS = [call("send_receipt", order_id="A123"), call("add_note", order_id="A123", note="Broken.")]


def report(position=0, /, *, in_error=None, **changes):
    """A model that copies one call's output, apart from `changes`."""

    def entry(turn):
        output = turn.outputs[position]
        error = None if output["ok"] else output["error"] | (in_error or {})
        status = "ok" if output["ok"] else "error"
        return say({"call_id": output["call_id"], "status": status, "data": output["data"], "error": error} | changes)

    return entry


@pytest.fixture
def payments(tmp_path, monkeypatch):
    monkeypatch.setenv("PAYMENTS_FILE", str(tmp_path / "payments.db"))
    return Payments(tmp_path / "payments.db")


@pytest.fixture
def run(server, payments, sqlite_url):
    def run(*script, database=sqlite_url, **options):
        server.script = script
        with Engine([orders.agent], database, clock=SettableClock(skip_waits=True), **options) as engine:
            return engine.run(orders.agent, "A customer writes.")

    return run


def test_lookup_is_reported_with_typed_data(run):
    task = run(call("lookup_order", order_id="A123"), report())

    assert task.answer.data == Order(**KETTLE)


@pytest.mark.parametrize(
    ("asked", "code", "retryable"),
    [
        (call("lookup_order", order_id="missing"), "ORDER_NOT_FOUND", False),
        (call("lookup_order", order_id="timeout"), "UPSTREAM_TIMEOUT", True),
        (call("refund", order_id="missing", cents=1), "ORDER_NOT_FOUND", False),
        (call("refund", order_id="A123", cents=4201), "INVALID_AMOUNT", False),
        (call("refund", order_id="A123", cents=-1), "INVALID_AMOUNT", False),
        (call("send_receipt", order_id="A123"), "NOT_REFUNDED", False),
    ],
)
def test_failure_reaches_the_answer_with_its_code(run, payments, asked, code, retryable):
    answer = run(asked, report()).answer

    assert (answer.status, answer.data, answer.error.code, answer.error.retryable) == ("error", None, code, retryable)
    assert payments.refunds() == payments.receipts() == []


@pytest.mark.parametrize(
    ("misreport", "error_type"),
    [
        pytest.param(report(1, in_error={"code": "UPSTREAM_TIMEOUT"}), "report_mismatch", id="changed code"),
        pytest.param(report(1, call_id="call_invented"), "report_unknown_call", id="invented call_id"),
        pytest.param(report(1, in_error={"retryable": True}), "report_mismatch", id="flipped retryable"),
        pytest.param(report(1, data=KETTLE), "report_mismatch", id="data on a failure"),
        pytest.param(report(1, error=None), "report_mismatch", id="error object left out"),
        pytest.param(report(0), "report_missing", id="failed call left out"),
    ],
)
def test_misreported_failure_is_caught_and_repaired(run, sqlite_url, misreport, error_type):
    task = run([call("lookup_order", order_id=order_id) for order_id in ("A123", "missing")], misreport, report(1))

    assert query(sqlite_url, "SELECT error_type FROM workflow_audit_validations WHERE NOT ok") == [(error_type,)]
    assert (task.answer.error.code, task.answer.error.retryable) == ("ORDER_NOT_FOUND", False)


def test_payment_service_would_pay_a_repeated_refund(payments):
    for _ in range(2):
        orders.refund(ToolContext.for_test(deps=payments), "A123", 4200)

    assert len(payments.refunds()) == 2


def test_second_task_for_the_same_order_gets_the_first_refund(run, payments):
    first, second = run(REFUND, report()), run(REFUND, report())

    assert payments.refunds() == [first.answer.data] == [second.answer.data]
    assert second.calls[0].envelope["replayed"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_each_effect_happens_once_when_its_first_attempt_breaks(run, payments, database, when):
    unbroken = {f"{when} the tool {name}" for name in ("refund", "send_receipt", "add_note")}

    def break_once(point):
        if point in unbroken:
            unbroken.remove(point)
            raise ConnectionResetError

    task = run(REFUND, AFTERWARDS, report(), database=database, probe=break_once)

    assert not unbroken
    assert isinstance(task.answer.data, Refund)
    assert payments.refunds() == [task.answer.data]
    assert payments.receipts() == ["A123"]
    assert query(database, "SELECT * FROM order_notes") == [("A123", "Broken.")]
