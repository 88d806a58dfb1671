import json

import pytest

from tests.support.desk import SECOND_AGENT
from tests.support.log import copied, error_of, invoke
from tests.support.sql import column
from workflow.testing import Fault, call, say


def test_stdout_is_the_answer_alone_whatever_the_app_prints(desk):
    result = desk("run", "refund 42")
    (id,) = desk.statuses()
    assert result.stdout == "done\n"
    assert result.stderr.index(f"Task {id}\n") < result.stderr.index("the tool is running")
    assert desk.effects == ["42"]


def test_json_is_one_task_object_and_a_rerun_does_nothing_again(desk):
    words = ("run", "refund 42", "--id", "t", "--tenant", "acme", "--context", '{"user": "u1"}')
    (task,) = desk.objects(*words, "--metadata", '{"try": 1}')
    assert task.keys() >= {"id", "status", "answer", "error", "tool_errors", "usage", "blocked"}
    assert (task["id"], task["status"], task["answer"], task["tenant"]) == ("t", "completed", "done", "acme")
    assert json.loads(desk.server.requests[1]["input"][-1]["output"])["data"]["context"] == {"user": "u1"}
    assert desk.objects(*words, "--metadata", '{"try": 2}') == [task]
    assert (desk.effects, len(desk.server.requests)) == (["42"], 2)


def test_a_reused_id_with_other_input_is_refused_and_changes_nothing(desk):
    desk("run", "refund 42", "--id", "t")
    before = desk.steps()
    assert "already belongs" in error_of(desk("run", "refund 43", "--id", "t", exits=2))
    assert (desk.steps(), desk.effects) == (before, ["42"])


def test_a_failed_task_exits_1_with_commands_that_continue_it(sqlite_desk):
    desk = sqlite_desk
    result = desk("run", "refuse", "--id", "-it's odd", exits=1)
    assert result.stdout == "" and "MODEL_REFUSED" in result.stderr
    desk.server.script = [say("yes")]
    invoke(*copied(result.stderr, "last good step:"))
    assert "completed  yes" in invoke(*copied(result.stderr, "Then:")).stdout


def test_a_completed_task_says_that_it_had_tool_errors(sqlite_desk):
    assert "1 tool error: ORDER_NOT_FOUND" in sqlite_desk("run", "refund missing").stderr


def test_files_instructions_and_a_follow_up_reach_the_model(sqlite_desk):
    desk = sqlite_desk
    (desk.folder / "a.pdf").write_bytes(b"%PDF-1.4")
    desk("run", "first", "--id", "a", "--file", "a.pdf")
    assert desk("run", "second", "--follows", "a", "--instructions", "Be brief").stdout == "second\n"
    request = desk.server.requests[-1]
    assert request["instructions"] == "Be brief"
    assert request["input"][0]["content"][1]["filename"] == "a.pdf"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["hi", "--context", "{user}"], "--context is not JSON"),
        (["hi", "--metadata", "[1]"], "--metadata is not a JSON object"),
        (["hi", "--file", "absent.pdf"], "Cannot read absent.pdf"),
        (["hi", "--follows", "absent"], "no task absent"),
        (["hi", "--id", ""], "The id must be"),
        (["hi", "--agent", "nobody"], "--agent: support"),
        ([" "], "The input is empty"),
    ],
)
def test_bad_options_get_one_line_and_store_no_task(sqlite_desk, words, cause):
    sqlite_desk("db", "upgrade")
    assert cause in error_of(sqlite_desk("run", *words, exits=2))
    assert sqlite_desk.statuses() == {} and not sqlite_desk.server.requests


def test_an_app_with_several_agents_needs_one_named(sqlite_desk):
    sqlite_desk.write_app(SECOND_AGENT)
    assert "--agent: support, sales" in error_of(sqlite_desk("run", "hi", exits=2))
    assert sqlite_desk.objects("run", "hi", "--agent", "sales")[0]["agent"] == "sales"


def test_live_text_marks_a_discarded_attempt_and_stays_out_of_stdout(sqlite_desk):
    desk = sqlite_desk
    desk.write_app(delivery="stream")
    desk.server.inject(Fault.cut_stream(reply=say("a first draft")))
    result = desk("run", "the answer", "--json")
    draft, _, after = result.stderr.partition("[The text above is discarded.")
    assert "a first draft\n" in draft and "the answer\n" in after
    assert json.loads(result.stdout)["answer"] == "the answer"


def test_an_agent_with_sensitive_fields_shows_no_live_text(sqlite_desk):
    desk = sqlite_desk
    desk.write_app(delivery="stream", sensitive=("cents",))
    desk.server.script = [call("refund", order_id="42", cents=98765), say("I sent 98765")]
    result = desk("run", "go")
    assert result.stdout == "I sent ***\n"
    assert "I sent" not in result.stderr and "98765" not in result.stderr


def test_control_characters_are_spelled_out_and_json_keeps_their_meaning(desk):
    desk.write_app(delivery="stream")
    text = "退款\x1b[2J\x07\r\x9b\u202e\x00\nforged  completed"
    desk.server.script = [say(text)]
    outputs = [desk("run", "go", "--id", "t"), desk("list"), desk("list", "--json")]
    for result in outputs:
        raw = result.stdout_bytes.decode() + result.stderr_bytes.decode()
        assert "退款" in raw and not set(raw) & set("\x1b\x07\r\x9b\u202e\x00")
    assert len(outputs[1].stdout.splitlines()) == 2
    assert json.loads(outputs[2].stdout)["answer"] == text
    assert column(desk.url, "SELECT status FROM workflow_tasks") == ["completed"]
