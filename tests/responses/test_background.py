from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import eventually
from workflow.testing import Fault, Hold, Reply, call, say

LOOP = [call("refund", order="42"), say("done")]


def parked(chat, **hold_options):
    """A task whose first response is still being made, and whose engine has gone."""
    chat.clock.skip_waits = False
    first = chat.start(LOOP, delivery="background")
    hold = chat.server.hold(**hold_options)
    with ThreadPoolExecutor() as pool:
        pool.submit(chat.again, id="t")
        try:
            eventually(lambda: first.list(status="waiting"))
        finally:
            first.stop()
    chat.clock.skip_waits = True
    chat.restart()
    return hold


def test_another_engine_picks_the_response_up_by_its_id(stored):
    hold = parked(stored)
    assert stored.attempts("response_id") == hold.response_ids
    hold.release()
    assert [task.answer for task in stored.engine.resume()] == ["done"]
    assert (len(stored.server.requests), stored.refunds) == (2, ["42"])
    assert all(body["store"] and body["background"] for body in stored.server.requests)


def test_polling_holds_no_slot(chat):
    hold = Hold(3)
    engine = chat.start([Reply(say("done"), hold=hold)], delivery="background")
    for _ in range(3):
        engine.submit(chat.agent, "Hi")
    chat.clock.skip_waits = False
    with ThreadPoolExecutor() as pool:
        tasks = pool.submit(engine.resume, concurrency=1)
        try:
            hold.wait()
        finally:
            hold.release()
    assert [task.answer for task in tasks.result()] == ["done"] * 3


def test_faults_while_polling_cost_no_second_response_and_no_rows(chat):
    chat.run([say("done")], delivery="background")
    chat.server.inject(Fault.http(500), Fault.drop(), Fault.html(), Fault.http(404), Fault.http(404), on="retrieve")
    assert chat.again(id="troubled").answer == "done"
    assert len(chat.server.requests) == 2
    counts = chat.column("SELECT COUNT(*) FROM workflow_audit_steps GROUP BY task_id")
    assert counts[0] == counts[1]


def test_an_expired_response_is_asked_for_again(chat):
    parked(chat).release()
    chat.server.forget()
    chat.clock.advance(60)
    assert (chat.engine.wait("t").answer, chat.refunds) == ("done", ["42"])
    assert chat.attempts() == ["transient", "completed", "completed"]


def test_a_server_that_keeps_no_response_is_not_paid_without_end(chat):
    def never_readable(turn):
        chat.clock.advance(60)
        chat.server.inject(Fault.http(404, None, "Not found"), on="retrieve")
        return say("done") if len(chat.server.requests) < 10 else Fault.http(400)

    task = chat.run(never_readable, delivery="background")
    assert (task.error.code, task.error.message, len(chat.server.requests)) == ("MODEL_UNAVAILABLE", "Not found", 5)


@pytest.mark.parametrize(("beats_cancel", "status"), [(False, "cancelled"), (True, "completed")])
def test_cancel_reaches_the_server_and_records_what_really_happened(chat, beats_cancel, status):
    parked(chat, beats_cancel=beats_cancel)
    task = chat.engine.cancel("t", by="operator")
    assert (task.status, chat.attempts(), chat.refunds) == ("cancelled", [status], [])
    assert (task.usage.total_tokens > 0) is beats_cancel
    assert chat.engine.resume() == []


def test_a_follow_up_declines_the_calls_of_a_response_that_beat_its_cancellation(chat):
    parked(chat, beats_cancel=True)
    chat.engine.cancel("t", by="operator")
    assert (chat.again("And now?", follows="t").answer, chat.refunds) == ("done", [])
    assert "cancelled before this ran" in chat.sent("function_call_output")[0]["output"]


def test_a_response_whose_id_comes_after_the_cancellation_is_cancelled_too(chat):
    def cancelled_meanwhile(turn):
        chat.engine.cancel("t", by="operator")
        return Reply(say("late"), hold=Hold())

    assert chat.run(cancelled_meanwhile, delivery="background").status == "cancelled"
    assert chat.server.http_requests[-1].path.endswith(f"{chat.server.generations[0]['id']}/cancel")
