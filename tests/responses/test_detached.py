import threading

import pytest

from tests.support.waiting import eventually
from workflow import tool
from workflow.testing import Fault, call, compaction, raw_call, say


def exporter(chat, **options):
    release = threading.Event()

    @tool(scope="call", detached=True, **options)
    def export() -> str:
        """Take a while."""
        chat.refunds.append("export")
        assert release.wait(60)
        return "file.csv"

    return [export, *chat.tools], release


def outputs(chat):
    return chat.column("SELECT output FROM workflow_audit_calls WHERE call_id = 'slow' AND output IS NOT NULL")


SLOW = raw_call("export", "{}", "slow")


def final(turn):
    return say(f"See {turn.output_for('slow')['data']}")


@pytest.mark.parametrize("history", ["local", "chain", "conversation"])
def test_the_model_goes_on_and_an_answer_counts_only_once_the_call_is_closed(chat, history):
    tools, release = exporter(chat)
    engine = chat.start(
        [[SLOW, call("lookup", order="1")], [compaction(), say("Early")], final], tools=tools, history=history
    )
    for event in engine.stream(chat.agent, "Hi", id="t"):
        if getattr(event, "kind", None) == "response" and len(chat.server.requests) == 2:
            assert engine.get("t").status == "running"
            release.set()
    assert (event.task.answer, chat.refunds, chat.server.rejections) == ("See file.csv", ["export"], [])
    assert chat.server.requests[0]["tools"][0]["async"] is True


def test_an_answer_that_crossed_with_the_result_is_asked_for_again(chat):
    tools, release = exporter(chat)

    def early(turn):
        release.set()
        eventually(lambda: outputs(chat))
        return say("Early")

    task = chat.run([[SLOW, call("lookup", order="1")], early, final], tools=tools, history="chain")
    assert task.answer == "See file.csv"


def test_a_result_that_comes_during_a_lost_request_goes_with_the_next(chat):
    tools, release = exporter(chat)

    def lost(turn):
        if turn.output_for("slow"):
            return final(turn)
        release.set()
        eventually(lambda: outputs(chat))
        return Fault.drop()

    chat.clock.skip_waits = False
    assert chat.run([[SLOW, call("lookup", order="1")], lost], tools=tools, history="chain").answer == "See file.csv"


def test_a_call_without_the_flag_is_waited_for(chat):
    tools, release = exporter(chat)
    release.set()
    assert chat.run([[SLOW | {"async": False}, call("lookup", order="1")], final], tools=tools).answer == "See file.csv"
    assert len(chat.server.requests) == 2


def test_an_open_call_outlives_its_engine_and_is_answered_under_its_own_id(stored):
    tools, release = exporter(stored, approval=True)
    task = stored.run([[SLOW, call("lookup", order="1")], say("Early"), final], tools=tools)
    assert (task.blocked.call_id, task.answer, len(stored.server.requests)) == ("slow", None, 2)
    release.set()
    stored.restart().approve("t", by="operator")
    assert (stored.engine.wait("t").answer, stored.refunds) == ("See file.csv", ["export"])
