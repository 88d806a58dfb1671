import json
import os
import threading

import pytest

from workflow import EndTask, InputError, TaskConflict, tool
from workflow.testing import Reply, call, raw_call, reasoning, refuse, say

NO_ERROR = {"code": None, "message": None, "retryable": False}


def test_a_tool_loop_stores_each_step_in_order(stored):
    task = stored.run([[reasoning("hm"), call("refund", order="42")], say("已退款")], instructions="Be brief")
    assert (task.status, task.answer, task.error, stored.refunds) == ("completed", "已退款", None, ["42"])
    assert stored.column("SELECT kind FROM workflow_audit_steps ORDER BY seq") == [
        *("submitted", "request", "response", "function_call", "tool_planned", "tool_started", "tool_finished"),
        *("function_call_output", "request", "response", "validation", "completed"),
    ]
    first, second = stored.server.requests
    assert first["store"] is False and second["instructions"] == "Be brief"
    assert second["input"][1:3] == stored.server.generations[0]["output"]
    assert json.loads(second["input"][3]["output"]) == {"ok": True, "data": {"refunded": "42"}, "error": NO_ERROR}
    assert task.usage.total_tokens == sum(each["usage"]["total_tokens"] for each in stored.server.generations)
    assert stored.attempts("response_id") == [each["id"] for each in stored.server.generations]
    assert all(stored.attempts("request_id"))
    assert stored.engine.get("t") == task


def test_parallel_calls_are_each_answered_under_their_own_id_in_the_models_order(chat):
    calls = [
        raw_call("lookup", '{"order":"1"}', "a"),
        raw_call("lookup", '{"order":"missing"}', "b"),
        raw_call("nothing", "{}", "c"),
        raw_call("refund", '{"order":', "d"),
        raw_call("refund", '{"order":"1","extra":1}', "e"),
        raw_call("refund", '{"order":"2"}', "f"),
    ]
    task = chat.run([calls, say("done")])
    outputs = [(item["call_id"], json.loads(item["output"])) for item in chat.sent("function_call_output")]
    codes = [None, "ORDER_NOT_FOUND", "UNKNOWN_TOOL", "INVALID_ARGUMENTS", "INVALID_ARGUMENTS", None]
    assert [(id, output["error"]["code"]) for id, output in outputs] == list(zip("abcdef", codes, strict=True))
    error = {"code": "ORDER_NOT_FOUND", "message": "No such order", "retryable": False}
    assert outputs[1][1] == {"ok": False, "data": None, "error": error}
    assert [failure.call_id for failure in task.tool_errors] == list("bcde")
    assert (task.status, chat.refunds) == ("completed", ["2"])


def test_reads_of_one_turn_run_at_the_same_time(chat):
    together = threading.Barrier(3)

    @tool(effect="read", max_attempts=1)
    def meet() -> bool:
        """Wait for the others."""
        return together.wait(30) >= 0

    task = chat.run([[call("meet")] * 3, say("done")], tools=[meet])
    assert [each.envelope["data"] for each in task.calls] == [True] * 3


REFUND = call("refund", order="42")
UNUSABLE = {
    "refusal": (Reply(REFUND, refuse("I cannot")), "MODEL_REFUSED", "I cannot"),
    "incomplete": (Reply(REFUND, incomplete_reason="content_filter"), "RESPONSE_INCOMPLETE", "content_filter"),
    "cut call": ({**REFUND, "status": "incomplete"}, "RESPONSE_INCOMPLETE", "cut short"),
    "failed": (Reply(REFUND, error={"code": "invalid_prompt", "message": "Nope"}), "RESPONSE_FAILED", "Nope"),
    "new status": (Reply(REFUND, status="paused"), "RESPONSE_FAILED", "paused"),
    "unfinished": (Reply(REFUND, status="in_progress"), "RESPONSE_FAILED", "in_progress"),
    "nameless call": ([REFUND, {**REFUND, "name": None}], "RESPONSE_FAILED", "lacks"),
    "runaway": ([REFUND] * 1001, "RESPONSE_FAILED", "1000 calls"),
    "same call_id": ([{**REFUND, "call_id": "twice"}] * 2, "DUPLICATE_CALL_ID", "twice"),
    "nothing": (Reply(), "EMPTY_ANSWER", "neither"),
    "blank": (say(" \n"), "EMPTY_ANSWER", "neither"),
    "commentary only": ([reasoning(), say("Let me see", phase="commentary")], "EMPTY_ANSWER", "neither"),
}


@pytest.mark.parametrize(("entry", "code", "words"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_response_is_stored_runs_nothing_and_is_left_out_of_a_retry(chat, entry, code, words):
    task = chat.run([entry])
    assert (task.status, task.error.code, task.answer, chat.refunds) == ("failed", code, None, [])
    assert words in task.error.message
    assert chat.attempts("response_id") == [each["id"] for each in chat.server.generations]
    assert len(chat.server.generations) == (3 if code == "EMPTY_ANSWER" else 1)
    chat.server.script = [say("better")]
    assert chat.retry().answer == "better"
    assert chat.server.requests[1] == chat.server.requests[0]


def test_text_beside_a_call_and_commentary_are_not_the_answer(chat):
    last = [say("Thinking", phase="commentary"), say("Done", phase="final_answer"), say("Bye", phase="commentary")]
    assert chat.run([[say("On it"), REFUND], last]).answer == "Done"


def test_first_tool_choice_is_sent_on_the_first_turn_only(chat):
    chat.run([REFUND, say("done")], first_tool_choice="refund", request_options={"temperature": 0})
    assert [body.get("tool_choice") for body in chat.server.requests] == [{"type": "function", "name": "refund"}, None]
    assert [body["temperature"] for body in chat.server.requests] == [0, 0]


def test_the_turn_limit_starts_no_effect_that_the_model_could_not_hear_of(chat):
    task = chat.run([call("refund", order="1"), call("refund", order="2"), say("done")], max_turns=2)
    assert (task.error.code, chat.refunds, len(chat.server.requests)) == ("TURN_LIMIT", ["1"], 2)
    assert (chat.retry().answer, chat.refunds) == ("done", ["1", "2"])


def test_an_answer_on_the_last_turn_counts(chat):
    assert chat.run([REFUND, say("done")], max_turns=2).answer == "done"


def test_the_token_budget_and_the_deadline_end_a_task(chat):
    costly = Reply(REFUND, usage={"input_tokens": 90, "output_tokens": 10})
    assert chat.run([costly], token_budget=100, deadline=1000).error.code == "TOKEN_LIMIT"
    chat.server.script = lambda turn: chat.clock.advance(1001) or Reply(REFUND, fields={"usage": None})
    assert (chat.again().error.code, chat.refunds) == ("DEADLINE_EXCEEDED", [])


def test_a_tool_can_end_the_task_with_its_own_code(chat):
    @tool(effect="read")
    def screen() -> None:
        """Check for fraud."""
        raise EndTask("FRAUD", "Stop here")

    task = chat.run([[call("screen"), REFUND]], tools=[screen, *chat.tools])
    assert (task.error.code, task.error.message, chat.refunds, len(chat.server.requests)) == (
        "FRAUD",
        "Stop here",
        [],
        1,
    )


def test_a_tools_exception_and_a_denial_reach_the_model_as_codes_alone(chat):
    @tool(effect="read", max_attempts=2)
    def broken() -> None:
        """Fail."""
        raise RuntimeError("private detail")

    @tool(effect="read", authorize=lambda ctx: False)
    def guarded() -> None:
        """Never allowed."""

    task = chat.run([[call("broken"), call("guarded")], say("sorry")], tools=[broken, guarded])
    found = [(failure.code, failure.retryable) for failure in task.tool_errors]
    assert found == [("TOOL_EXECUTION_FAILED", True), ("NOT_AUTHORIZED", False)]
    assert "private detail" not in json.dumps(chat.server.requests)


def test_the_same_id_is_the_same_task_and_other_input_is_refused(chat):
    task = chat.run([REFUND, say("done")])
    assert chat.again(id="t", metadata={"not": "compared"}) == task
    for other in ({"input": "Other"}, {"tenant": "acme"}, {"context": {"user": 1}}, {"instructions": "New"}):
        with pytest.raises(TaskConflict, match="workflow show t"):
            chat.again(id="t", **other)
    assert (chat.refunds, len(chat.server.requests)) == (["42"], 2)


def test_bad_submissions_are_refused_with_nothing_stored(chat):
    chat.start([say("done")])
    loop = {}
    loop["self"] = loop
    bad = [{"input": each} for each in ("", " ", None, 5, [], ["text"], {"role": "user"})]
    bad += [{"id": "a\x00"}, {"id": "x" * 300}, {"context": [1]}, {"context": loop}, {"context": {"x": object()}}]
    for options in [*bad, {"colour": "red"}]:
        with pytest.raises(InputError):
            chat.again(**options)
    assert (chat.engine.list(), chat.server.requests) == ([], [])


@pytest.mark.parametrize("key", ["", " \n", "“sk-private”"])
def test_a_missing_or_mangled_key_is_named_and_nothing_is_stored(chat, key):
    os.environ["OPENAI_API_KEY"] = key  # the chat restores it
    with pytest.raises(InputError, match="OPENAI_API_KEY") as refusal:
        chat.run([say("done")])
    assert chat.engine.list() == [] and "private" not in str(refusal.value)


def test_a_key_read_from_a_file_with_its_line_end_works(chat):
    chat.server.api_key = os.environ["OPENAI_API_KEY"]
    os.environ["OPENAI_API_KEY"] += "\r\n"
    assert chat.run([say("done")]).answer == "done"


def test_storage_is_linear_in_the_conversation(stored):
    instructions = "A long rule. " * 1000
    stored.start(
        lambda turn: call("lookup", order="x" * 500) if turn.number < int(turn.input) else say("done"),
        instructions=instructions,
        max_turns=40,
    )
    sizes = []
    for turns in (4, 24):
        assert stored.again(str(turns), id=str(turns)).answer == "done"
        size = "SELECT SUM(LENGTH(payload)) FROM workflow_audit_steps WHERE task_id = :id"
        sizes.append(stored.column(size, id=str(turns))[0] / turns)
    assert sizes[1] <= sizes[0]
    assert stored.everything_stored().count(instructions) == 1
