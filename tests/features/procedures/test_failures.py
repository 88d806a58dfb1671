"""Errors, exceptions, and what a retry makes anew."""

import threading
from dataclasses import dataclass

import pytest

from tests.support.rig import codes
from workflow import DecisionRefused, EndTask, ToolError, procedure, tool
from workflow.testing import call as model_call

C1 = {"customer": "c1", "cents": 900}
ALL_THREE = ["charge c1", "provision c1", "welcome c1"]


def full():
    return ToolError("FULL", "No room for c1.")


def again(engine, id="job"):
    engine.retry(id)
    task = engine.wait(id)
    assert engine.verify() == []
    return task


def test_an_error_fails_the_task_unchanged_and_a_retry_makes_that_call_anew(rig, shop):
    shop.errors["provision"] = [full(), full()]
    engine = rig.open(onboard := shop.onboard())
    task = engine.run(onboard, C1, id="job")
    assert (task.status, task.error.code, task.error.message) == ("failed", "FULL", "No room for c1.")
    assert (again(engine).status, shop.done) == ("failed", ["charge c1"])
    task = again(engine)
    assert (task.answer, shop.done) == ({"receipt": "charge-c1"}, ALL_THREE)
    assert codes(task) == ["ok", "FULL", "FULL", "ok", "ok"]


@pytest.mark.parametrize(("errors", "status"), [(2, "completed"), (3, "failed")])
def test_a_retryable_error_is_raised_only_after_max_attempts_with_one_approval(rig, shop, errors, status):
    shop.errors["charge"] = [ToolError("FLAKY", f"Try {number}", retryable=True) for number in range(errors)]
    engine = rig.open(onboard := shop.onboard(shop.tools(charge={"approval": True})))
    engine.approve(engine.run(onboard, C1, id="job").id)
    task = engine.wait("job")
    assert (task.status, engine.verify()) == (status, [])
    assert rig.column("SELECT attempt FROM workflow_audit_attempts WHERE tool = 'charge' ORDER BY 1") == [1, 2, 3]
    if status == "failed":
        assert (task.error.message, [str(each) for each in task.effects_failed]) == ("Try 2", ["charge(c1): FLAKY"])
        engine.approve(again(engine).id)
        task = engine.wait("job")
    assert (task.effects_failed, shop.done) == ([], ALL_THREE)


def test_an_error_that_was_caught_is_given_again_after_a_retry(run, shop):
    tools, shop.errors = shop.tools(), {"charge": [full()], "welcome": [full()]}

    def job(call):
        with pytest.raises(ToolError):
            call(shop.charge, customer="c1")
        call(shop.welcome, customer="c1")

    engine, _ = run(job, *tools)
    assert (codes(again(engine)), shop.done) == (["FULL", "FULL", "ok"], ["welcome c1"])


def test_a_retry_makes_anew_the_call_behind_another_exception_and_the_reads_after_it(run, shop):
    tools, shop.errors["charge"] = [*shop.tools(), shop.tool("look", effect="read")], [full()]

    def job(call):
        try:
            call(shop.charge, customer="c1")
        except ToolError as error:
            raise ValueError(call(shop.look, customer="c1")["id"]) from error
        call(shop.welcome, customer="c1")

    engine, task = run(job, *tools)
    assert (task.error.code, task.error.message) == ("PROCEDURE_FAILED", "job raised ValueError: look-c1")
    assert (again(engine).status, shop.done) == ("completed", ["look c1", "charge c1", "welcome c1"])


def test_a_retry_never_goes_on_from_an_effect_that_the_function_has_reversed(run, shop):
    tools, shop.errors["provision"] = [*shop.tools(), shop.tool("pay_back")], [full()]

    def job(call):
        call(shop.charge, customer="c1")
        try:
            call(shop.provision, customer="c1")
        except ToolError:
            call(shop.pay_back, customer="c1")
            raise

    engine, task = run(job, *tools)
    assert "A retry does not call provision again, since pay_back has acted" in task.error.message
    assert (again(engine).error.code, shop.done) == ("FULL", ["charge c1", "pay_back c1"])


def test_a_retry_finishes_a_handler_whose_own_call_failed(run, shop):
    tools, shop.errors = shop.tools(), {"provision": [full()], "refund": [ToolError("CLOSED", "Later")]}

    def job(call):
        call(shop.charge, customer="c1")
        try:
            call(shop.provision, customer="c1")
        except ToolError:
            call(shop.refund, customer="c1")
            raise

    engine, task = run(job, *tools)
    assert task.error.code == "CLOSED"
    assert (again(engine).error.code, shop.done) == ("FULL", ["charge c1", "refund c1"])


def test_a_retry_makes_anew_only_the_failed_ones_of_all(run, shop):
    tools = [shop.tool(name, scope="call") for name in "abc"]
    shop.errors = {"a": [full()], "c": [full()]}
    engine, task = run(lambda call: call.all(*(call.of(each, customer="c1") for each in tools)), *tools)
    assert (task.status, shop.done) == ("failed", ["b c1"])
    assert again(engine).answer == [{"id": "a-c1"}, {"id": "b-c1"}, {"id": "c-c1"}]
    assert sorted(shop.done) == ["a c1", "b c1", "c c1"]


@pytest.mark.parametrize("error", [KeyError("receipt"), SystemExit(3), StopIteration()])
def test_a_bug_fails_the_task_and_its_fix_goes_on_from_there(run, shop, sqlite_rig, error):
    tools, bugs = shop.tools(), [error]

    def job(call):
        call(shop.charge, customer="c1")
        if bugs:
            raise bugs.pop()
        call(shop.welcome, customer="c1")

    engine, task = run(job, *tools)
    assert task.error.message.startswith(f"job raised {type(error).__name__}")
    assert "raise bugs.pop()" in sqlite_rig.output("show", "job")
    assert (codes(again(engine)), shop.done) == (["ok", "ok"], ["charge c1", "welcome c1"])


@pytest.mark.parametrize("raiser", ["tool", "function"])
def test_end_task_undoes_what_was_done(run, shop, raiser):
    tools, shop.errors["provision"] = shop.tools(), [EndTask("FULL", "No") if raiser == "tool" else full()]

    def job(call):
        call(shop.charge, customer="c1")
        try:
            call(shop.provision, customer="c1")
        except ToolError as error:
            assert raiser == "function", "a tool's EndTask cannot be caught"
            raise EndTask(error.code, error.message) from error

    engine, task = run(job, *tools)
    assert (task.error.code, shop.done) == ("FULL", ["charge c1", "refund c1"])
    with pytest.raises(DecisionRefused, match="has been undone"):
        engine.retry("job")


def test_a_retry_after_end_task_with_nothing_to_undo_makes_that_call_anew(run, shop):
    tools, shop.errors["welcome"] = shop.tools(), [EndTask("FULL", "No")]
    engine, _ = run(lambda call: [call(each, customer="c1")["id"] for each in (shop.provision, shop.welcome)], *tools)
    assert (again(engine).answer, shop.done) == (["provision-c1", "welcome-c1"], ["provision c1", "welcome c1"])


def test_its_deadline_counts_from_its_first_call(run, shop, sqlite_rig):
    tools = shop.tools()

    def job(call):
        call(shop.charge, customer="c1")
        sqlite_rig.clock.advance(0 if shop.runs else 61)
        shop.runs += 1
        call(shop.welcome, customer="c1")

    engine, task = run(job, *tools, deadline=60)
    assert (task.error.code, shop.done) == ("DEADLINE_EXCEEDED", ["charge c1"])
    assert (again(engine).status, shop.done) == ("completed", ["charge c1", "welcome c1"])


def test_a_retry_of_a_block_does_not_hand_a_tools_end_task_to_the_function(run, shop):
    tools, both = shop.tools(), threading.Barrier(2, timeout=10)

    @tool(key="error")
    def fail(error: str) -> None:
        both.wait()
        raise EndTask("FULL", "No") if error == "end" else ConnectionError()

    def job(call):
        call(shop.charge, customer="c1")
        call.all(call.of(fail, error="end"), call.of(fail, error="lost"), return_errors=True)
        call(shop.welcome, customer="c1")

    engine, _ = run(job, *tools, fail)
    engine.resolve(again(engine).blocked.operation_id, applied={})
    assert engine.wait("job").error.code == "FULL"
    engine.resume()
    assert shop.done == ["charge c1", "refund c1"]


def test_a_retry_makes_anew_each_call_whose_error_is_in_a_group(run, shop):
    tools, shop.errors = shop.tools()[:3], {"charge": [full()], "welcome": [full()]}

    def job(call):
        results = call.all(*(call.of(each, customer="c1") for each in tools), return_errors=True)
        if errors := [each for each in results if isinstance(each, ToolError)]:
            raise ExceptionGroup("Some failed", errors)

    engine, task = run(job, *tools)
    assert (task.status, again(engine).status, sorted(shop.done)) == ("failed", "completed", ALL_THREE)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("fails_at", ["provision", "welcome"])
def test_a_person_is_asked_before_a_child_that_has_acted_on_an_error_is_started_anew(run, shop, depth, fails_at):
    tools = [shop.tool(name, scope="task") for name in ("charge", "provision", "pay_back", "welcome")]
    shop.errors = {"provision": [full()], fails_at: [full()]}

    @procedure(tools=tools)
    def onboard(call):
        call(shop.charge, customer="c1")
        try:
            call(shop.provision, customer="c1")
        except ToolError:
            call(shop.pay_back, customer="c1")
            if fails_at == "provision":
                raise
        call(shop.welcome, customer="c1")

    inner = onboard.as_tool()
    child = inner if depth == 1 else procedure(lambda call: call(inner), tools=[inner], name="outer").as_tool()
    engine, task = run(lambda call: call(child), child)
    assert (task.status, again(engine).blocked.reason) == ("failed", "approval")
    engine.deny("job")
    assert (engine.wait("job").error.code, shop.done) == ("APPROVAL_DENIED", ["charge c1", "pay_back c1"])
    engine.approve(again(engine).id)
    assert (engine.wait("job").status, shop.done[2:], engine.verify()) == ("completed", ALL_THREE[1:], [])


def test_a_model_does_not_start_such_a_child_anew_unasked(sqlite_rig, shop):
    tools, shop.errors["provision"] = [*shop.tools(), shop.tool("pay_back")], [full()]

    @procedure(tools=tools)
    def onboard(call, customer: str):
        call(shop.charge, customer=customer)
        try:
            call(shop.provision, customer=customer)
        except ToolError:
            call(shop.pay_back, customer=customer)
            raise

    task = sqlite_rig.run([onboard.as_tool()], *(model_call("onboard", customer=each) for each in ("c1", "c2", "c1")))
    assert (codes(task), task.blocked.reason) == (["CHILD_FAILED", "ok", None], "approval")
    assert "provision c1" not in shop.done


def test_an_exception_that_cannot_be_changed_fails_the_task(run, monkeypatch):
    monkeypatch.setattr("workflow.features.procedures.runner.MAX_SECONDS_BETWEEN_CALLS", 10)

    @dataclass(frozen=True)
    class Refusal(Exception):
        reason: str

    def job(call):
        raise Refusal("No")

    assert run(job)[1].error.message.endswith("Refusal: No")


@pytest.mark.parametrize("in_child", [False, True])
def test_a_retry_is_refused_once_another_task_has_undone_what_it_counts_on(rig, shop, in_child):
    tools, shop.errors["provision"] = shop.tools(), [full()]
    pay = procedure(lambda call: call(shop.charge, customer="c1"), tools=tools, name="pay")
    pay_back = procedure(lambda call: call(shop.refund, customer="c1"), tools=tools, name="pay_back")

    @procedure(tools=[*tools, pay.as_tool()])
    def job(call):
        call(pay.as_tool()) if in_child else pay(call)
        call(shop.provision, customer="c1")

    engine = rig.open(job, pay_back)
    engine.run(job, {}, id="job")
    engine.run(pay_back, {}, id="support")
    with pytest.raises(DecisionRefused, match="Task support has run refund to undo charge"):
        engine.retry("job")
    assert (engine.run(job, {}).status, shop.done) == ("completed", ["charge c1", "refund c1", *ALL_THREE[:2]])
