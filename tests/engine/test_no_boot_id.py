"""A host that gives its processes no boot id, as macOS and Windows do."""

import signal

import pytest

from tests.support.rig import Rig, turns
from workflow.testing import call

APP = """
import os, pathlib, signal, time
from workflow import Agent, ToolContext, tool

read_text, monotonic = pathlib.Path.read_text, time.monotonic

def without_proc(path, *args, **options):
    if path.name == "boot_id":
        raise FileNotFoundError(path)
    return read_text(path, *args, **options)

pathlib.Path.read_text = without_proc
time.monotonic = lambda: monotonic() + 30 * 86400  # a month of uptime

@tool(effect="idempotent", key="order_id", idempotency_window=86400)
def refund(ctx: ToolContext, order_id: str) -> str:
    with open("effects", "a") as file:
        print(ctx.idempotency_key, file=file)
    if ctx.attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return "refunded"

clerk = Agent("clerk", tools=[refund])
"""


@pytest.mark.slow
def test_an_idempotent_tool_runs_again_after_a_crash(log_url, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with Rig(log_url, folder=tmp_path) as rig:
        where = ["--app", "app.py", "--db", log_url]
        assert rig.spawn("run", turns(call("refund", order_id="42")), *where).wait() == -signal.SIGKILL
        assert rig.spawn("resume", *where).wait() == 0
        first, second = rig.effects
        assert first == second
