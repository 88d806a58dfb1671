"""The page finds every task that an operator is looking for, and says what is wrong with it."""

import html
import shlex
import traceback

import pytest

from tests.support.history import CARD, only_on, shop_at
from tests.support.log import invoke
from tests.ui.serving import serving
from workflow.common.text import dumps
from workflow.ui import formats
from workflow.ui.urls import Urls


def test_a_search_finds_every_task_that_asked_whatever_came_of_it(site):
    expected = {
        '"a3"': ["awaiting"],
        '"a2"': ["denied"],
        '"42"': ["conflict", "other-tenant", "replay", "refund"],
        "raises-a": ["waiter", "unknown"],
        "missing": ["lied", "reworded"],
    }
    assert {text: site.get(Urls("")("/", q=text)).listed for text in expected} == expected


def test_a_tools_error_code_is_a_filter(site):
    assert site.get("/?code=DECLINED").listed == ["declined"]
    assert site.get("/?code=MODEL_REFUSED").listed == ["refused"]


def test_an_operation_shows_each_task_that_awaits_its_approval(own_history):
    with shop_at(own_history.url) as shop:
        second = shop.run("second", "awaiting")
    with serving(own_history.url) as site:
        page = site.get(site.get("/tasks/second").link("See the operation"))
    approvals = [shlex.split(line)[2:5] for line in page.commands if " approve " in line]
    assert [words[0] for words in approvals] == ["awaiting", "second"] and approvals[1][2] == second.blocked.call_id


def test_an_exception_is_named_with_its_masked_message_wherever_it_is_shown(site):
    task = site.get("/tasks/unknown")
    operation = site.get(task.link("See the operation"))
    places = [operation.section("attempts"), *map(task.section, ("needs", "calls", "steps"))]
    assert all("ConnectionError: Reset while paying ***" in each and CARD not in each for each in places)


@only_on("sqlite", "own_history")
def test_a_task_that_nobody_will_move_says_so_and_a_decision_works_as_copied(own_history):
    own_history.query("UPDATE workflow_tasks SET status = 'running', worker = 'w:1', due_at = NULL WHERE id = 'queued'")
    with serving(own_history.url) as site:
        page = site.get("/tasks/queued")
        assert "w:1, is dead or has gone silent" in page.section("summary")
        assert page.commands[0].startswith("workflow resume queued --db sqlite:///") and 'fills="--app"' in page.body
        assert "queued running Its worker is dead" in site.get("/").section("tasks")
        assert "What holds it up" not in site.get("/tasks/refund").body
        invoke(*shlex.split(site.get("/tasks/refused").commands[0])[1:])
        assert "No worker is running" in site.get("/tasks/refused").section("summary")


@only_on("sqlite", "own_history")
def test_text_that_is_cut_says_so(own_history):
    own_history.output("cancel", "queued", "--by", "ops", "--reason", "because " * 100)
    with serving(own_history.url) as site:
        assert "because…" in site.get("/").section("tasks")
        assert site.get("/tasks/queued").link("Read the rest")


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (dumps({"answer": 'Say "hi"\n\tto C:\\ <b>'}), 'Say "hi" to C:\\ <b>'),
        ('{"input":"\\u05d0 \\ud83d\\ude00","context":{"a":1}}', "\u05d0 😀"),
        (dumps({"answer": {"note": "one\ntwo", "n": 1}}), '{"note": "one two", "n": 1}'),
        (dumps({"answer": "x" * 188 + "\n" * 9})[:201], "x" * 188 + "…"),
        (dumps({"answer": "\u202e"}), "\\u202e"),
    ],
)
def test_a_preview_reads_as_the_text_does(content, shown):
    markup = str(formats.preview(content)).replace("<bdi>", "").replace("</bdi>", "")
    assert html.unescape(markup) == shown and "<" not in markup


@pytest.mark.parametrize(
    "error", [ValueError("1 error\n  field\n    missing"), ExceptionGroup("several", [KeyError("order")])]
)
def test_the_end_of_a_traceback_is_found(error):
    with pytest.raises(Exception) as caught:
        raise error from OSError("the cause")
    found = formats.raised("".join(traceback.format_exception(caught.value)))
    assert found == f"ValueError: {error}" if isinstance(error, ValueError) else found.endswith("KeyError: 'order'")
