import pytest

from tests.support.sql import query
from workflow import Engine
from workflow.examples.documents import agent
from workflow.testing import call, raw_call, say

COMMAND = "daphne -b 127.0.0.1 -p 8000 project.asgi:application"
READ = call("lookup_document", document_id="asgi-deploy")


def answer(*, sources=(("asgi-deploy", "r3"),), command=COMMAND, summary="Use Daphne."):
    cited = [{"document_id": document_id, "revision": revision} for document_id, revision in sources]
    return say({"summary": summary, "sources": cited, "command": command})


@pytest.fixture
def ask(server, sqlite_url):
    def ask(*script, question="How do I start it?", allowed=("asgi-deploy",)):
        server.script = script
        with Engine([agent], sqlite_url) as engine:
            return engine.run(agent, question, context=None if allowed is None else {"allowed_documents": allowed})

    return ask


def test_first_turn_must_call_a_tool_and_later_ones_may_answer(ask, server):
    task = ask(READ, answer())

    assert (task.status, task.answer.command) == ("completed", COMMAND)
    assert [request.get("tool_choice", "auto") for request in server.requests] == ["required", "auto"]


@pytest.mark.parametrize(
    ("bad_call", "code"),
    [
        pytest.param(call("delete_document", document_id="asgi-deploy"), "UNKNOWN_TOOL", id="unknown tool"),
        pytest.param(raw_call("lookup_document", '{"document_id": "asgi'), "INVALID_ARGUMENTS", id="broken JSON"),
        pytest.param(
            call("lookup_document", document_id="reverse-proxy", allowed_documents=["reverse-proxy"]),
            "INVALID_ARGUMENTS",
            id="extra argument",
        ),
    ],
)
def test_bad_call_is_answered_with_its_code_and_the_model_can_try_again(ask, bad_call, code):
    task = ask(bad_call, READ, answer())

    assert task.status == "completed"
    assert [failure.code for failure in task.tool_errors] == [code]
    assert task.calls[0].envelope["data"] is None


@pytest.mark.parametrize("allowed", [["asgi-deploy", "no-such-document"], None], ids=["listed", "no context"])
def test_forbidden_document_looks_exactly_like_a_missing_one(ask, server, allowed):
    others = [call("lookup_document", document_id=name) for name in ("reverse-proxy", "no-such-document")]

    task = ask([READ, *others], answer(), allowed=allowed)

    found, forbidden, missing = (each.envelope for each in task.calls)
    assert found["ok"]
    assert forbidden == missing
    assert forbidden["error"]["code"] == "DOCUMENT_NOT_AVAILABLE"
    assert "websocket" not in str(server.requests)


def test_context_can_allow_the_second_document(ask):
    read = call("lookup_document", document_id="reverse-proxy")

    task = ask(read, answer(sources=[("reverse-proxy", "r2")], command=None), allowed=["reverse-proxy"])

    assert task.status == "completed"
    assert task.calls[0].envelope["data"]["upstream"] == "127.0.0.1:8000"


def test_repeated_call_id_fails_the_task_and_runs_nothing(ask, sqlite_url):
    twin = raw_call("lookup_document", '{"document_id": "asgi-deploy"}', call_id="call_twin")

    task = ask([twin, twin], answer())

    assert (task.status, task.error.code) == ("failed", "DUPLICATE_CALL_ID")
    assert query(sqlite_url, "SELECT seq FROM workflow_audit_steps WHERE kind = 'tool_started'") == []


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        pytest.param(answer(sources=[("asgi-deploy", "r2")]), "is r3, not r2", id="wrong revision"),
        pytest.param(answer(sources=[]), "at least one source", id="no source"),
        pytest.param(answer(sources=[("reverse-proxy", "r2")]), "was not retrieved", id="source that was refused"),
        pytest.param(answer(command=COMMAND.replace("127.0.0.1", "0.0.0.0")), "Copy it exactly", id="wrong command"),
    ],
)
def test_answer_with_a_valid_shape_and_a_wrong_fact_is_sent_back(ask, server, wrong, complaint):
    task = ask([READ, call("lookup_document", document_id="reverse-proxy")], wrong, answer())

    assert complaint in str(server.requests[2]["input"][-1])
    assert (task.answer.sources[0].revision, task.answer.command) == ("r3", COMMAND)


def test_answer_that_stays_wrong_is_never_delivered(ask):
    task = ask(READ, answer(command="rm -rf /srv"))

    assert (task.status, task.error.code, task.answer) == ("failed", "INVALID_ANSWER", None)


def test_model_that_never_answers_is_stopped_after_four_turns(ask, server):
    task = ask(READ)

    assert (task.error.code, len(server.requests)) == ("TURN_LIMIT", 4)


def test_question_in_traditional_chinese_is_readable_in_the_log(server, database):
    question, summary = "請問要如何啟動 ASGI 伺服器？", "請用 Daphne 啟動，並綁定本機的 8000 埠。"
    server.script = [READ, answer(summary=summary)]

    with Engine([agent], database) as engine:
        task = engine.run(agent, question)

    assert task.answer.summary == summary
    assert question in str(server.requests[0]["input"])
    for words in (question, summary):
        assert query(database, "SELECT seq FROM workflow_audit_steps WHERE payload LIKE :words", words=f"%{words}%")
