import itertools
import time
from email.utils import formatdate
from functools import partial

import pytest
from openai import AsyncAzureOpenAI

from workflow.testing import Fault, Reply, call, say

LOOP = [call("refund", order="42"), say("done")]
KEY = "sk-a-key-for-this-test"


def waits(chat):
    """The seconds between each failure and the next request."""
    times = chat.column("SELECT at FROM workflow_steps WHERE kind IN ('request', 'request_failed') ORDER BY seq")
    return [sent - failed for failed, sent in zip(times[1::2], times[2::2], strict=False)]


PASSING = {
    "500": Fault.http(500),
    "408": Fault.http(408),
    "409": Fault.http(409),
    "locked": Fault.http(400, "conversation_locked"),
    "proxy page": Fault.html(),
    "gateway page": Fault.html(502),
    "dropped": Fault.drop(),
    "lost reply": Fault.lost_reply(),
}


@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
def test_a_passing_fault_is_one_row_and_the_same_request_goes_again(chat, fault):
    task = chat.run(LOOP, fault, client=chat.client(max_retries=5))
    assert (task.answer, chat.refunds) == ("done", ["42"])
    assert chat.attempts() == ["transient", "completed", "completed"]
    assert len(chat.server.requests) == 3 and chat.server.requests[0] == chat.server.requests[1]


def test_backoff_doubles_until_the_task_fails_and_a_retry_keeps_the_results(chat):
    task = chat.run([LOOP[0], Fault.http(503, "server_is_overloaded", "Busy")])
    assert (task.error.code, task.error.message) == ("MODEL_UNAVAILABLE", "Busy")
    assert chat.attempts() == ["completed", *["transient"] * 5] and len(chat.server.requests) == 6
    chat.server.script = LOOP
    assert (chat.retry().answer, chat.refunds) == ("done", ["42"])


def test_each_wait_is_at_least_twice_the_one_before(chat):
    chat.run([say("done")], *[Fault.http(500)] * 4)
    assert [wait >= least for wait, least in zip(waits(chat), (0.49, 0.99, 1.99, 3.99), strict=True)] == [True] * 4


@pytest.mark.parametrize("form", ["seconds", "milliseconds", "date"])
def test_retry_after_is_honoured(chat, form):
    headers = {
        "seconds": {"retry-after": "300"},
        "milliseconds": {"retry-after-ms": "300000", "retry-after": "1"},
        "date": {"retry-after": formatdate(time.time() + 420, usegmt=True)},
    }
    assert chat.run([say("done")], Fault.http(503, headers=headers[form])).answer == "done"
    assert waits(chat)[0] >= 299


def test_an_unreadable_retry_after_is_ignored(chat):
    faults = [Fault.http(503, retry_after=text) for text in ("soon", "-5", "inf", "1e999")]
    assert chat.run([say("done")], *faults).answer == "done"


def test_rate_limits_do_not_use_up_a_tasks_tries(chat):
    task = chat.run([say("done")], *[Fault.http(429, "rate_limit_exceeded", retry_after=0.01)] * 5)
    assert (task.answer, chat.attempts()) == ("done", [*["throttled"] * 5, "completed"])


def test_a_response_that_failed_on_the_server_is_asked_for_again(chat):
    replies = iter([Reply(LOOP[0], error="server_error"), say("done")])
    assert chat.run(lambda turn: next(replies)).answer == "done"
    assert (chat.attempts(), chat.refunds) == (["failed", "completed"], [])


def test_a_permanent_refusal_fails_at_once_in_the_apis_words(chat):
    chat.start(LOOP)
    for status, message in (
        (400, "Bad field"),
        (403, "Flagged"),
        (422, "No"),
        (429, "Request too large for it"),
    ):
        chat.server.inject(Fault.http(status, None, message))
        task = chat.again()
        assert (task.status, task.error.code, task.error.message) == ("failed", "REQUEST_REJECTED", message)
    chat.server.inject(Fault("http", status=400, error="A bare message"), Fault.html(403))
    assert [chat.again().error.message for _ in range(2)] == ["A bare message", "The server answered HTTP 403."]
    assert len(chat.server.requests) == 6


ACCOUNT = {
    "quota": Fault.http(429, None, "Pay first", type="insufficient_quota"),
    "model": Fault.http(404, "model_not_found", "Pay first"),
    "long wait": Fault.http(429, None, "Pay first", retry_after=86400),
}


@pytest.mark.parametrize("fault", ACCOUNT.values(), ids=ACCOUNT)
def test_a_fault_of_the_account_leaves_the_task_resumable(chat, fault):
    task = chat.run(LOOP, fault)
    assert (task.status, task.error.code, len(chat.server.requests)) == ("queued", "MODEL_UNAVAILABLE", 1)
    assert task.error.message.startswith("Pay first")
    assert [task.answer for task in chat.engine.resume()] == ["done"]


def test_a_key_that_the_server_quotes_reaches_no_row(chat):
    chat.server.api_key = "another"
    task = chat.run([Reply(error={"code": "odd", "message": f"Bad {KEY}"})], client=chat.client(api_key=KEY))
    assert task.error.message == "Incorrect API key provided: ***."
    chat.server.api_key = KEY
    assert chat.engine.wait("t").error.message == "Bad ***"
    assert KEY not in chat.everything_stored()


def test_a_key_that_is_no_valid_header_reaches_no_row(chat):
    task = chat.run(LOOP, client=chat.client(api_key=f"{KEY}\n"))
    assert task.error.code == "MODEL_UNAVAILABLE" and KEY not in chat.everything_stored()


def test_an_unreachable_server_is_named_without_its_password(chat, closed_port):
    task = chat.run(LOOP, client=chat.client(base_url=f"http://me:hunter22@127.0.0.1:{closed_port}/v1"))
    assert (task.error.code, task.error.message) == ("MODEL_UNAVAILABLE", "No response from 127.0.0.1: ConnectError.")
    assert "hunter22" not in chat.everything_stored()


def test_the_clients_timeout_ends_an_attempt(chat):
    chat.server.hold(1)
    chat.start([say("done")], client=chat.client(timeout=0.2))
    chat.again(id="t")
    assert chat.attempts()[0] == "transient" and "Timeout" in chat.attempts("message")[0]


@pytest.mark.parametrize(
    ("history", "delivery", "credential"),
    [("local", "plain", "api_key"), ("chain", "stream", "azure_ad_token"), ("conversation", "background", "api_key")],
)
def test_an_azure_client_runs_a_loop(chat, history, delivery, credential):
    chat.server.api_key = KEY
    client = AsyncAzureOpenAI(azure_endpoint=chat.server.url, api_version="preview", **{credential: KEY})
    task = chat.run(LOOP, client=client, model="my-deployment", history=history, delivery=delivery)
    assert (task.answer, chat.refunds, chat.server.rejections) == ("done", ["42"], [])
    for request in chat.server.http_requests:
        assert request.path.startswith("/openai/") and request.query["api-version"] == "preview"


def test_an_azure_token_that_the_server_quotes_reaches_no_row(chat):
    chat.server.api_key = "another"
    client = AsyncAzureOpenAI(
        azure_endpoint=chat.server.url, api_version="preview", azure_ad_token_provider=lambda: KEY
    )
    assert chat.run(LOOP, client=client).error.message == "Incorrect API key provided: ***."
    assert KEY not in chat.everything_stored()


@pytest.mark.parametrize("source", ["azure token", "azure token provider", "key provider", "header"])
def test_a_credential_from_any_source_is_taken_out_of_every_kind_of_error(chat, source):
    numbers = itertools.count()

    async def renewed():
        return f"{KEY}-{next(numbers)}"

    def quote(turn):
        message = f"Bad {chat.server.http_requests[-1].headers['authorization']}"
        return {
            "http": Fault.http(400, None, message),
            "stream": Fault.stream_error("odd", message, nested=True, reply=say("x")),
            "response": Reply(error={"code": "odd", "message": message}),
        }[turn.input]

    azure = partial(AsyncAzureOpenAI, azure_endpoint=chat.server.url, api_version="preview")
    client = {
        "azure token": lambda: azure(azure_ad_token=KEY),
        "azure token provider": lambda: azure(azure_ad_token_provider=renewed),
        "key provider": lambda: chat.client(api_key=renewed),
        "header": lambda: chat.client(default_headers={"Authorization": f"Bearer {KEY}"}),
    }[source]()
    chat.start(quote, client=client, delivery="stream")
    assert [chat.again(kind).error.message for kind in ("http", "stream", "response")] == ["Bad Bearer ***"] * 3
    assert KEY not in chat.everything_stored()
