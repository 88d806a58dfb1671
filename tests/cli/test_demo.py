"""`workflow demo` as a newcomer runs it: a real process, in an empty folder, with no key."""

import json
import os
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.log import invoke
from tests.support.sql import column
from workflow.examples.payments import Payments

# Each run starts two Python processes, which takes minutes on a very busy machine.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def demo(tmp_path):
    def demo(*options, **variables):
        command = [sys.executable, "-m", "workflow", "demo", *options]
        environment = os.environ | {"TMPDIR": str(tmp_path)} | variables
        # The timeout catches a process that prints everything and then never exits.
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=250)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return demo


def test_demo_pays_once_tells_the_story_and_suggests_commands_that_work(demo, tmp_path):
    users_log = tmp_path / "mine.db"

    result = demo(WORKFLOW_DATABASE_URL=f"sqlite:///{users_log}")

    (payments_file,) = tmp_path.glob("workflow-demo-*/payments.db")
    (refund,) = Payments(payments_file).refunds()
    story, _, suggestions = result.stdout.partition("Try next")
    for words in ("scripted", "is r3, not r2", "SIGKILL", "refund interrupted", "refund applied", refund.reference):
        assert words in story
    assert result.stderr == ""
    assert not users_log.exists()

    *commands, page = [after_the_program(shlex.split(line)) for line in suggestions.splitlines() if " --db " in line]
    timeline, rejected, request, _ = (invoke(*words, exits=0).stdout for words in commands)
    assert page == ["ui", "--db", f"sqlite:///{tmp_path}/workflow-demo.db"]
    assert "succeeded by reconciler (attempts: 1)" in timeline
    assert "is r3, not r2" in rejected
    assert refund.reference in json.loads(request)["input"][-1]["output"]


def after_the_program(words):
    return words[3:] if words[1] == "-m" else words[1:]


@pytest.mark.slow
def test_second_run_keeps_the_first_and_has_a_crash_and_a_refund_of_its_own(demo, database):
    runs = [json.loads(demo("--db", database, "--json").stdout) for _ in range(2)]

    paid = [[refund.order_id for refund in Payments(run["payments_file"]).refunds()] for run in runs]
    assert paid == [["A123"], ["A124"]]
    assert column(database, "SELECT status FROM workflow_audit_tasks") == ["completed"] * 4
    settled = column(database, "SELECT settled_by FROM workflow_audit_operations WHERE tool = 'refund'")
    assert settled == ["reconciler"] * 2


def test_database_that_the_demo_did_not_make_is_left_alone(tmp_path):
    path = tmp_path / "shop.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE customers (name TEXT)")
    before = path.read_bytes()

    result = invoke("demo", "--db", f"sqlite:///{path}", exits=2)

    assert "leaves it alone" in result.stderr
    assert path.read_bytes() == before
