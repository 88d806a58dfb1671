"""`authorize` and `approval`."""

import pytest

from tests.support.payments import REFUND, Payments, drop
from tests.support.rig import codes, turns
from workflow import DecisionRefused


def test_only_true_authorizes_a_call(rig):
    answers = [False, None, (False, "not yours"), "no", True]

    async def may_refund(ctx, **_):
        return answers.pop(0)

    payments = Payments()
    task = rig.run([payments.tool(authorize=may_refund)], [REFUND] * 5)
    assert (codes(task), len(payments.attempts)) == (["NOT_AUTHORIZED"] * 4 + ["ok"], 1)


def test_a_person_is_asked_unless_the_approval_rule_says_false(rig):
    def rule(ctx, **_):
        return ctx.context["answer"]

    engine = rig.engine(Payments().tool(approval=rule))
    contexts = [{"answer": True}, {}, {"answer": None}, {"answer": False}]
    tasks = [engine.run("clerk", turns(REFUND), context=context) for context in contexts]
    assert [task.blocked and task.blocked.reason for task in tasks] == ["approval"] * 3 + [None]
    assert ["raised KeyError" in task.blocked.message for task in tasks[:3]] == [False, True, False]


def test_an_approval_is_logged_runs_nothing_itself_and_covers_the_calls_later_attempts(rig):
    payments = Payments(drop)
    engine = rig.engine(payments.idempotent_tool(approval=True))
    task = engine.run("clerk", turns(REFUND), id="t")
    assert task.blocked.command == f"workflow approve t --call {task.blocked.call_id}"
    with pytest.raises(DecisionRefused, match="needs approval"):
        engine.retry("t")
    assert (engine.approve("t", by="finance", reason="Checked").status, payments.attempts) == ("queued", [])
    assert (codes(engine.wait("t")), len(payments.attempts)) == (["ok"], 2)
    logged = rig.query("SELECT action, actor, reason, operation_id FROM workflow_audit_decisions")
    assert logged == [("approve", "finance", "Checked", task.blocked.operation_id)]


def test_a_denied_call_runs_nothing_and_the_same_call_again_needs_its_own_approval(rig):
    payments = Payments()
    engine = rig.engine(payments.tool(approval=True))
    task = engine.wait(engine.deny(engine.run("clerk", turns(REFUND, REFUND)).id).id)
    assert (codes(task), task.blocked.reason, payments.attempts) == (["APPROVAL_DENIED", None], "approval", [])


def test_nobody_is_asked_to_approve_a_call_that_is_not_authorized(rig):
    task = rig.run([Payments().tool(approval=True, authorize=lambda ctx, **_: False)], REFUND)
    assert codes(task) == ["NOT_AUTHORIZED"]


def test_two_approved_calls_of_one_operation_run_it_once(rig):
    payments = Payments()
    engine = rig.engine(payments.tool(approval=True))
    for id in [engine.run("clerk", turns(REFUND)).id for _ in range(2)]:
        engine.approve(id)
    assert sorted(codes(task) for task in engine.resume()) == [["ok"], ["replayed"]]
    assert payments.refunds == [("42", 500)]
