import asyncio
import json

import pytest

from tests.support.waiting import eventually
from workflow import AsyncEngine, Discarded, Finished, StepStored, TextDelta
from workflow.testing import Fault, Reply, call, reasoning, say

LOOP = [[reasoning("hm"), call("refund", order="42")], say("The refund is made")]


def shown(events):
    """The text that a caller is left with."""
    text = ""
    for event in events:
        text = "" if isinstance(event, Discarded) else text + event.text if isinstance(event, TextDelta) else text
    return text


def test_text_arrives_before_the_response_ends_and_its_id_is_already_stored(chat):
    engine = chat.start([say("Hello there, reader")], delivery="stream")
    hold = chat.server.hold(after_events=-1)
    events = engine.stream(chat.agent, "Hi", id="t")
    first = next(event for event in events if isinstance(event, TextDelta))
    assert eventually(lambda: [id for id in chat.attempts("response_id") if id]) == hold.response_ids
    assert chat.attempts() == ["pending"]
    hold.release()
    rest = list(events)
    assert shown([first, *rest]) == rest[-1].task.answer == "Hello there, reader"


@pytest.mark.parametrize("delivery", ["plain", "stream", "background"])
def test_the_async_engine_announces_every_stored_step(chat, delivery):
    async def listen():
        async with AsyncEngine([chat.define(LOOP, delivery=delivery)], chat.url, clock=chat.clock) as engine:
            return [event async for event in engine.stream(chat.agent, "Hi")]

    events = asyncio.run(listen())
    steps = [event for event in events if isinstance(event, StepStored)]
    assert [step.kind for step in steps] == chat.column("SELECT kind FROM workflow_audit_steps ORDER BY seq")
    assert next(step.content for step in steps if step.kind == "function_call") == {"order": "42"}
    assert shown(events) == ("The refund is made" if delivery == "stream" else "")
    assert isinstance(events[-1], Finished) and events[-1].task.answer == "The refund is made"


CUTS = {
    "cut": Fault.cut_stream,
    "no terminal event": Fault.end_stream,
    "error event": Fault.stream_error,
    "nested error": lambda **options: Fault.stream_error(nested=True, **options),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_broken_stream_runs_no_tool_though_its_call_is_whole(chat, cut):
    engine = chat.start([say("Second try")], delivery="stream")
    chat.server.inject(cut(reply=[say("First try"), call("refund", order="42")]))
    events = list(engine.stream(chat.agent, "Hi", id="t"))
    assert (shown(events), chat.refunds) == ("Second try", [])
    assert chat.attempts("response_id") == [each["id"] for each in chat.server.generations]
    [payload] = chat.column("SELECT payload FROM workflow_audit_steps WHERE kind = 'request_failed'")
    assert json.loads(payload)["content"]["partial_output"] == chat.server.generations[0]["output"]
    assert chat.server.requests[1] == chat.server.requests[0]


def test_half_an_item_is_kept_for_audit(chat):
    chat.run(LOOP, Fault.cut_stream(5, reply=call("refund", order="1")), delivery="stream")
    [payload] = chat.column("SELECT payload FROM workflow_audit_steps WHERE kind = 'request_failed'")
    assert [item["arguments"] for item in json.loads(payload)["content"]["partial_output"]] == ['{"order"']
    assert chat.refunds == ["42"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_permanent_error_in_a_stream_is_not_retried(chat, nested):
    task = chat.run(LOOP, Fault.stream_error("invalid_prompt", "Nope", nested=nested), delivery="stream")
    assert (task.error.code, task.error.message, chat.refunds) == ("REQUEST_REJECTED", "Nope", [])


def test_items_missing_from_the_last_event_are_taken_from_those_before(chat):
    task = chat.run(LOOP, Fault.empty_output(), delivery="stream")
    assert (task.answer, chat.refunds, chat.server.rejections) == ("The refund is made", ["42"], [])


def test_rejected_and_incomplete_text_is_signalled_as_discarded(chat):
    script = [say("wrong"), Reply(say("half an ans"), status="incomplete")]
    engine = chat.start(script, delivery="stream", validator=lambda answer, task: False)
    events = list(engine.stream(chat.agent, "Hi"))
    assert sum(isinstance(event, Discarded) for event in events) == 2
    assert (shown(events), events[-1].task.error.code) == ("", "RESPONSE_INCOMPLETE")


def test_leaving_a_stream_early_leaves_the_task_resumable(chat):
    engine = chat.start(LOOP, delivery="stream")
    hold = chat.server.hold()
    events = engine.stream(chat.agent, "Hi", id="t")
    next(events)
    hold.wait()
    events.close()
    hold.release()
    assert (engine.wait("t").answer, chat.refunds, len(chat.server.generations)) == ("The refund is made", ["42"], 2)
