import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.log import invoke
from tests.support.refunds import APP, records, write_rows
from tests.support.sql import column
from workflow.cli import batch_reports
from workflow.testing import Fault


@pytest.fixture
def shop(new_shop):
    write_rows("in.jsonl", ["a", "b"])
    return new_shop


def batch(shop, *arguments, **env):
    return invoke("batch", *arguments, env=env, exits=None)


def test_a_rerun_says_how_many_rows_were_already_done(shop):
    first, second = batch(shop, "in.jsonl", "--output", "out.jsonl"), batch(shop, "in.jsonl")
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert "2 rows: 2 completed." in first.stdout
    assert "2/2 rows (0 failed, 0 blocked)" in first.stderr
    assert "\x1b" not in first.stderr
    assert "2 already done" in second.stdout
    assert "0:00:00 left" in second.stderr
    assert [each["answer"] for each in records("out.jsonl")] == shop.refunded() == ["a", "b"]


def test_json_prints_each_task_in_order_and_nothing_else(shop):
    result = batch(shop, "in.jsonl", "--json", "--output", "out.jsonl")
    expected = [record | {"unknown_operations": []} for record in records("out.jsonl")]
    assert [json.loads(line) for line in result.stdout.splitlines()] == expected


def test_failures_exit_1_grouped_by_code_with_the_next_command(shop):
    Path("in.csv").write_text("id,input\n1,Refund a\n2,Refuse\n3,Refuse\n")
    result = batch(shop, "in.csv", "--db", shop.url)
    assert result.exit_code == 1
    assert "2  MODEL_REFUSED (first: 2)" in result.stdout
    assert f"workflow list --status failed --db {shop.url}" in result.stdout


def test_an_exhausted_quota_exits_3_with_its_cause_and_the_same_command_finishes(shop):
    script, shop.server.script = shop.server.script, [Fault.http(429, "insufficient_quota", "No credit is left.")]
    stopped = batch(shop, "in.jsonl", "--output", "out.jsonl")
    assert stopped.exit_code == 3
    assert "Stopped early (MODEL_UNAVAILABLE): " in stopped.stdout and "No credit is left." in stopped.stdout
    assert [each["status"] for each in records("out.jsonl")] == ["queued", "queued"]
    shop.server.script = script
    assert batch(shop, "in.jsonl", "--output", "out.jsonl").exit_code == 0
    assert [each["answer"] for each in records("out.jsonl")] == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bad.csv"], "line 3: the id '1' is on line 2 too"),
        (["missing.csv"], "Cannot read missing.csv"),
        (["in.jsonl", "--output", "in.jsonl"], "is the input file"),
        (["in.jsonl", "--output", "nowhere/out.csv"], "Cannot write"),
        (["in.jsonl", "--template", "Refund {order}"], "no row with 'order'"),
        (["in.jsonl", "--prefix", "a\nb"], "The prefix"),
        (["in.jsonl", "--agent", "billing"], "no agent named 'billing'"),
    ],
)
def test_bad_input_exits_2_and_creates_nothing(shop, arguments, cause):
    Path("bad.csv").write_text("id,input\n1,Refund a\n1,Refund b\n")
    before = set(os.listdir())
    result = batch(shop, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert set(os.listdir()) == before


def test_a_dry_run_needs_no_key_and_creates_no_database(shop):
    before = set(os.listdir())
    result = batch(shop, "in.jsonl", "--dry-run", "--output", "out.csv", OPENAI_API_KEY=None)
    assert result.exit_code == 0
    assert "2 rows: 2 new, 0 already done" in result.stdout
    assert 'r0  "Refund a"' in result.stdout
    assert set(os.listdir()) == before


def test_a_dry_run_counts_what_the_log_has(shop):
    batch(shop, "in.jsonl")
    write_rows("in.jsonl", ["a", "b", "c"])
    shown = json.loads(batch(shop, "in.jsonl", "--dry-run", "--json").stdout)
    assert (shown["rows"], shown["new"], shown["already_done"]) == (3, 1, 2)
    assert len(column(shop.url, "SELECT id FROM workflow_tasks")) == 2


def test_a_missing_key_is_found_before_anything_is_stored(shop):
    result = batch(shop, "in.jsonl", OPENAI_API_KEY=None)
    assert result.exit_code == 2
    assert "OPENAI_API_KEY is not set" in result.stderr
    assert column(shop.url, "SELECT id FROM workflow_tasks UNION SELECT digest FROM workflow_batches") == []


def test_submitting_and_collecting_need_no_key(shop):
    submitted = batch(shop, "in.jsonl", "--submit-only", OPENAI_API_KEY=None)
    assert submitted.exit_code == 0
    assert "2 queued" in submitted.stdout
    assert "Next: workflow worker" in submitted.stdout
    invoke("worker", "--until-idle")
    assert batch(shop, "in.jsonl", "--output", "out.jsonl", OPENAI_API_KEY=None).exit_code == 0
    assert [each["answer"] for each in records("out.jsonl")] == ["a", "b"]


def test_a_stalled_batch_says_how_to_see_why(shop, monkeypatch):
    hold, note = shop.server.hold(), batch_reports.note

    def answer_once_it_is_said(text):
        note(text)
        if "wait for" in text:
            hold.release()

    monkeypatch.setattr(batch_reports, "STALL_SECONDS", 0)
    monkeypatch.setattr(batch_reports, "_LINE_SECONDS", 0)
    monkeypatch.setattr(batch_reports, "note", answer_once_it_is_said)
    assert "To see what the rest wait for: workflow resume --dry-run" in batch(shop, "in.jsonl").stderr


def test_the_default_database_is_never_created(shop):
    result = batch(shop, "in.jsonl", WORKFLOW_DATABASE_URL=None)
    assert result.exit_code == 2
    assert "workflow db upgrade" in result.stderr
    assert not Path("workflow.db").exists()


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_ctrl_c_still_writes_the_output(shop):
    hold = shop.server.hold()
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "workflow", "batch", "in.jsonl", "--output", "out.jsonl", "--concurrency", "1"]
    with subprocess.Popen(command, env=os.environ | shop.env | {"TERM": "xterm"}, stderr=terminal) as process:
        os.close(terminal)
        hold.wait()
        process.send_signal(signal.SIGINT)
        shown = b""
        with suppress(OSError), open(screen, "rb", buffering=0) as reader:  # a closed terminal reads as an error
            while chunk := reader.read(4096):
                shown += chunk
    assert process.returncode == 3
    assert "━" in shown.decode()
    assert "rows/s" in shown.decode()
    assert [each["status"] for each in records("out.jsonl")] == ["queued", "queued"]


@pytest.mark.slow
def test_the_script_runs_a_file(shop):
    script = Path(__file__).parents[2] / "scripts" / "run_batch.py"
    assert shop.start(APP, "in.jsonl", "--output", "out.jsonl", program=[script]).wait() == 0
    assert [each["answer"] for each in records("out.jsonl")] == ["a", "b"]
