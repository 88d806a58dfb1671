"""The crash harness on a procedure, with and without agents under it."""

import subprocess
import sys

import pytest

from workflow import Agent, Caller, InputError, ToolContext, procedure, tool
from workflow.testing import Point, crash_everywhere, say

effects: list[str] = []


@tool(effect="idempotent", key="customer", idempotency_window=86400)
def charge(ctx: ToolContext, customer: str) -> str:
    """Charge a customer."""
    if ctx.idempotency_key not in effects:
        effects.append(ctx.idempotency_key)
    return "paid"


@procedure(tools=[charge])
def onboard(call: Caller, customer: str) -> str:
    return call(charge, customer=customer)


ask_writer = Agent("writer").as_tool()


@procedure(tools=[charge, ask_writer])
def welcome(call: Caller, customer: str) -> str:
    call(charge, customer=customer)
    return call(ask_writer, input=f"Greet {customer}")["answer"]


def charged_once(outcome):
    assert (len(effects), outcome.task.status) == (1, "completed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "kwargs"),
    [([charged_once], {}), ([], {"check": charged_once}), ([None, charged_once], {}), ([[], charged_once], {})],
)
def test_a_procedure_needs_no_script(args, kwargs):
    outcomes = crash_everywhere(onboard, {"customer": "c1"}, *args, **kwargs, reset=effects.clear)
    assert Point("after the tool charge") in {outcome.point for outcome in outcomes}
    assert {(outcome.task.answer, len(outcome.server.requests)) for outcome in outcomes} == {("paid", 0)}


@pytest.mark.slow
def test_the_agents_that_a_procedure_calls_follow_the_script():
    outcomes = crash_everywhere(welcome, {"customer": "c1"}, [say("Hello.")], charged_once, reset=effects.clear)
    assert Point("after the request") in {outcome.point for outcome in outcomes}
    assert {outcome.task.answer for outcome in outcomes} == {"Hello."}


@pytest.mark.parametrize(
    ("subject", "args", "advice"),
    [
        (welcome, [charged_once], "script for the model of writer"),
        (welcome, [None, charged_once], "script for the model of writer"),
        (welcome, [[say("Hello.")]], "script, check"),
        (onboard, [], r"crash_everywhere\(onboard, input, check\)"),
        (onboard, [[]], r"crash_everywhere\(onboard, input, check\)"),
    ],
)
def test_a_missing_script_or_check_is_named(subject, args, advice):
    with pytest.raises(InputError, match=advice):
        crash_everywhere(subject, {"customer": "c1"}, *args)


WITH_NO_MODEL = """
import sys, threading
from workflow import Caller, procedure, tool
from workflow.testing import crash_everywhere

@tool(effect="read")
def look() -> int:
    return 1

@procedure(tools=[look])
def count(call: Caller) -> int:
    return call(look)

def check(outcome):
    assert outcome.task.answer == 1
    assert "scripted-server" not in [thread.name for thread in threading.enumerate()]

assert len(crash_everywhere(count, {}, check)) > 1
assert "openai" not in sys.modules
"""


@pytest.mark.slow
def test_with_no_model_no_server_starts_and_the_sdk_is_not_loaded():
    ran = subprocess.run([sys.executable, "-c", WITH_NO_MODEL], capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
