import json
import os
import signal
from pathlib import Path

import pytest

from tests.support.sql import column
from tests.support.waiting import eventually

slow = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "scripts" / "resume.py"


def line_with(process, text):
    return next(line for line in process.stderr if text in line)


def stop_politely(desk, words, number):
    desk.submit("refund slow", "refund 2")
    process = desk.start_inside_a_refund(*words, "--lease", "3")
    process.send_signal(number)
    line_with(process, "Stopping once")

    def lease_end():
        return max(column(desk.url, "SELECT expires_at FROM workflow_workers WHERE host IS NOT NULL"))

    at_the_signal = lease_end()
    eventually(lambda: lease_end() > at_the_signal)
    assert desk.statuses() == {"refund-slow": "running", "refund-2": "queued"}
    (desk.folder / "go").touch()
    stderr = process.communicate()[1]
    assert process.returncode == (0 if words[0] == "worker" else 3) and "Traceback" not in stderr, stderr
    assert column(desk.url, "SELECT status FROM workflow_operations") == ["succeeded"]
    assert len(desk.server.requests) == 1
    desk("resume")
    assert desk.effects == ["slow", "2"]


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgres", marks=slow)], indirect=True)
@pytest.mark.slow
def test_sigterm_lets_a_workers_running_tool_finish_and_keeps_the_lease_meanwhile(desk):
    stop_politely(desk, ["worker", "--concurrency", "1"], signal.SIGTERM)


@slow
@pytest.mark.parametrize(
    "words",
    [["run", "refund slow", "--id", "refund-slow"], ["resume", "--concurrency", "1"]],
    ids=lambda words: words[0],
)
def test_ctrl_c_does_the_same(sqlite_desk, words):
    stop_politely(sqlite_desk, words, signal.SIGINT)


@slow
def test_a_second_signal_exits_at_once_and_the_task_can_be_found_by_the_id_that_was_printed(sqlite_desk):
    desk = sqlite_desk
    process = desk.start_inside_a_refund("run", "refund slow")
    id = line_with(process, "Task ").split()[1]
    assert "Left 1 task to live workers" in desk("resume", exits=3).stderr
    process.send_signal(signal.SIGINT)
    line_with(process, "Stopping once")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 3
    assert desk.objects("resume", id, exits=3)[0]["blocked"]["reason"] == "outcome_unknown"
    assert desk.effects == ["slow"]


@slow
def test_a_standing_worker_picks_up_new_tasks_and_exits_0_when_stopped_idle(desk):
    process = desk.start("worker", "--json")
    line_with(process, "Working for support")
    desk.submit("refund 1")
    assert json.loads(process.stdout.readline())["status"] == "completed"
    process.terminate()
    assert process.wait() == 0


@slow
def test_a_task_cancelled_inside_its_refund_shows_the_unknown_until_the_tool_reports_back(desk):
    process = desk.start_inside_a_refund("run", "refund slow", "--id", "t")
    assert len(desk.objects("cancel", "t")[0]["unknown_operations"]) == 1
    (desk.folder / "go").touch()
    assert process.wait() == 1
    assert desk.task("t")["unknown_operations"] == []


@slow
def test_a_resume_whose_reader_has_left_still_finishes_every_task(sqlite_desk):
    sqlite_desk.submit("a", "b", "c")
    reader, writer = os.pipe()
    os.close(reader)
    process = sqlite_desk.start("resume", "--concurrency", "1", stdout=writer)
    os.close(writer)
    assert process.wait() == 0
    assert set(sqlite_desk.statuses().values()) == {"completed"}


@slow
def test_a_terminal_that_closes_lets_the_running_tool_finish(sqlite_desk):
    desk = sqlite_desk
    desk.submit("refund slow", "refund 2")
    screen, terminal = os.openpty()
    default = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    words = ("resume", "--concurrency", "1")
    process = desk.start_inside_a_refund(*words, stdout=terminal, stderr=terminal, preexec_fn=default)
    os.close(terminal)
    os.close(screen)
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGHUP)
    (desk.folder / "go").touch()
    assert process.wait() == 3
    assert column(desk.url, "SELECT status FROM workflow_operations") == ["succeeded"]


@slow
def test_under_nohup_a_hangup_changes_nothing(sqlite_desk):
    desk = sqlite_desk
    ignore = lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)  # noqa: E731
    process = desk.start_inside_a_refund("run", "refund slow", preexec_fn=ignore)
    process.send_signal(signal.SIGHUP)
    (desk.folder / "go").touch()
    assert (process.communicate()[0], process.returncode) == ("done\n", 0)


@slow
def test_sigterm_lets_the_scripts_running_tool_finish(sqlite_desk):
    desk = sqlite_desk
    desk.submit("refund slow")
    process = desk.start_inside_a_refund(desk.app, program=[SCRIPT])
    second = desk.start(desk.app, program=[SCRIPT])
    assert (second.communicate()[0], second.returncode) == ("", 3)
    process.terminate()
    line_with(process, "Stopping once")
    (desk.folder / "go").touch()
    assert process.wait() == 3
    assert column(desk.url, "SELECT status FROM workflow_operations") == ["succeeded"]


@slow
def test_the_script_says_why_it_stopped_and_tries_a_tool_that_was_down_once(sqlite_desk):
    desk = sqlite_desk
    desk.unknown(*(f"down-{number}" for number in range(5)))
    desk.submit(*(f"refund down-again-{number}" for number in range(4)))
    process = desk.start(desk.app, program=[SCRIPT])
    assert "Stopped early (TOOL_PAUSED): The tool refund" in process.communicate()[1] and process.returncode == 3
    assert desk.objects("stats")[0]["unknown_operations"] == 6
