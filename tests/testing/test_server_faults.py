"""Faults, holds and background responses."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from workflow.testing import Fault, Hold, Reply, ScriptedServer, mcp_call, say


def ask(client, **options):
    return client.responses.create(model="m", input="hi", **options)


def post_without_reading(server, **options):
    body = json.dumps({"model": "m", "input": "hi", **options}).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(b"POST /v1/responses HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
    return connection


def test_injected_faults_happen_once_each_and_generate_nothing(server, client):
    server.inject(Fault.http(429, "slow_down", "Wait", retry_after=7), Fault.drop(), Fault.html())
    with pytest.raises(openai.RateLimitError) as caught:
        ask(client)
    assert (caught.value.code, caught.value.response.headers["retry-after"]) == ("slow_down", "7")
    with pytest.raises(openai.APIConnectionError):
        ask(client)
    assert ask(client).startswith("<html>")
    assert ask(client).output_text == "done"
    assert (len(server.requests), len(server.generations), server.rejections) == (4, 1, [])


def test_a_fault_in_a_script_happens_every_time(server, client):
    server.script = [Fault.http(503)]
    for _ in range(2):
        with pytest.raises(openai.InternalServerError):
            ask(client)


@pytest.mark.parametrize("stream", [False, True])
def test_a_lost_reply_has_done_its_work(server, client, stream):
    conversation = client.conversations.create().id
    server.script = [Fault.lost_reply(reply=Reply(mcp_call("shop", "pay"), say("paid"), delay=0.01))]
    tools = [{"type": "mcp", "server_label": "shop", "require_approval": "never"}]
    with pytest.raises(openai.APIConnectionError):
        ask(client, conversation=conversation, tools=tools, stream=stream)
    assert [item.type for item in client.conversations.items.list(conversation)] == ["message", "mcp_call", "message"]
    assert len(server.mcp_effects) == 1


@pytest.mark.parametrize("saved", [False, True])
def test_a_cut_stream_breaks_after_its_events(server, client, saved):
    conversation = client.conversations.create().id
    server.inject(Fault.cut_stream(3, saved=saved))
    events = []
    with pytest.raises(openai.APIConnectionError):
        for event in ask(client, stream=True, conversation=conversation):
            events.append(event)
    assert len(events) == 3
    assert len(server.conversations[conversation]) == (2 if saved else 0)


def test_a_stream_can_end_badly_in_four_more_ways(server, client):
    server.inject(Fault.end_stream(), Fault.empty_output(), Fault.stream_error("x"), Fault.stream_error(nested=True))
    assert list(ask(client, stream=True))[-1].type == "response.output_item.done"
    *_, done, terminal = ask(client, stream=True)
    assert (done.item.content[0].text, terminal.type, terminal.response.output) == ("done", "response.completed", [])
    error = list(ask(client, stream=True))[-1]
    assert openai.types.responses.ResponseErrorEvent.model_validate(error.to_dict()).code == "x"
    with pytest.raises(openai.APIError, match="The scripted stream failed"):
        list(ask(client, stream=True))


def test_a_held_request_waits_for_its_release_while_later_ones_pass(server, client):
    hold = Hold()
    server.script = [Reply(say("done"), hold=hold)]
    with ThreadPoolExecutor() as pool:
        held = pool.submit(ask, client)
        hold.wait()
        assert ask(client).status == "completed"
        assert not held.done()
        hold.release()
        assert [held.result().id] == hold.response_ids


def test_a_stream_can_be_held_just_before_its_end(server, client):
    hold = server.hold(after_events=-1)
    stream = ask(client, stream=True)
    assert any(event.type == "response.output_item.done" for event in stream)
    assert client.responses.retrieve(hold.response_ids[0]).status == "in_progress"
    hold.release()
    assert [event.type for event in stream] == ["response.completed"]


def test_a_background_stream_outlives_its_connection_and_resumes(server, client):
    hold = server.hold()
    server.inject(Fault.end_stream(2))
    created, queued = ask(client, background=True, stream=True)
    server.inject(Fault.http(500), on="retrieve")
    with pytest.raises(openai.InternalServerError):
        client.responses.retrieve(created.response.id)
    resumed = client.responses.retrieve(created.response.id, stream=True, starting_after=queued.sequence_number)
    hold.release()
    events = list(resumed)
    assert (events[0].sequence_number, events[-1].response.output_text, len(server.generations)) == (2, "done", 1)


def test_cancelling_can_be_repeated_and_can_lose_to_completion(server, client):
    server.hold()
    server.hold(beats_cancel=True)
    slow, racing = ask(client, background=True), ask(client, background=True)
    assert (slow.status, client.responses.retrieve(racing.id).status) == ("queued", "in_progress")
    assert [client.responses.cancel(slow.id).status for _ in range(2)] == ["cancelled"] * 2
    with pytest.raises(openai.BadRequestError, match="Cannot cancel a completed response"):
        client.responses.cancel(racing.id)
    assert client.responses.retrieve(racing.id).output_text == "done"


def test_a_client_that_vanishes_cancels_its_response_and_frees_the_conversation(server, client):
    conversation = client.conversations.create().id
    hold = server.hold()
    with post_without_reading(server, conversation=conversation) as connection:
        hold.wait()
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""
    assert client.responses.retrieve(hold.response_ids[0]).status == "cancelled"
    ask(client, conversation=conversation)
    assert len(server.conversations[conversation]) == 2


def test_many_requests_are_held_at_once_and_stopping_is_silent(caplog):
    # Both ends of each connection must fit under the usual limit of 1,024 open files.
    count = 300
    with ExitStack() as stack, ScriptedServer([say("done")]) as server:
        hold = server.hold(count)
        connections = [stack.enter_context(post_without_reading(server, stream=n % 2 == 0)) for n in range(count)]
        hold.wait()
        for connection in connections[::3]:
            connection.close()
    hold.release()
    assert len(server.generations) == count
    assert caplog.records == []
