"""Replies that the scripted server never gives, from a server that sends exactly what a test lists."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest


@pytest.fixture
def run(chat, monkeypatch):
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            reply = replies.pop(0)
            status, body = reply if isinstance(reply, tuple) else (200, reply)
            events = body if isinstance(body, list) else []
            self.send_response(status)
            self.end_headers()
            self.wfile.write(("".join(f"data: {json.dumps(each)}\n\n" for each in events) or json.dumps(body)).encode())

    def run(*given, **options):
        replies.extend(given)
        return chat.run([], **options)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        yield run
        server.shutdown()


def response(*output, **fields):
    return {"id": "r", "status": "completed", "output": output, **fields}


def message(text, **fields):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **fields}


def refund(stage, index):
    item = {"type": "function_call", "call_id": f"c{index}", "name": "refund", "arguments": f'{{"order":"{index}"}}'}
    return {"type": f"response.output_item.{stage}", "output_index": index, "item": item}


def end(*output, status="completed", **fields):
    return {"type": f"response.{status}", "response": response(*output, status=status, **fields)}


def test_output_rebuilt_from_events_keeps_the_models_order(chat, run):
    task = run([refund("done", 1), refund("done", 0), end()], [end(message("done"))], delivery="stream")
    assert (task.answer, chat.refunds) == ("done", ["0", "1"])


def test_output_is_not_rebuilt_from_a_part_of_its_items(chat, run):
    task = run([refund("done", 0), refund("added", 1), end()], [end(message("done"))], delivery="stream")
    assert (task.answer, chat.refunds, chat.attempts()) == ("done", [], ["transient", "completed"])


def test_a_message_that_was_cut_short_is_no_answer(run):
    assert run(response(message("Refund of 10", status="incomplete"))).error.code == "RESPONSE_INCOMPLETE"


@pytest.mark.parametrize("delivery", ["plain", "stream"])
def test_an_exhausted_quota_inside_a_response_fails_no_task(run, delivery):
    failed = end(status="failed", error={"code": "insufficient_quota", "message": "Pay first"})
    task = run([failed] if delivery == "stream" else failed["response"], delivery=delivery)
    assert (task.status, task.error.code, task.error.message) == ("queued", "MODEL_UNAVAILABLE", "Pay first")


def test_a_refusal_under_detail_is_told_in_the_servers_words(run):
    assert run((400, {"detail": "No such field"})).error.message == "No such field"


def test_a_token_in_an_mcp_path_reaches_no_row_when_quoted_alone(chat, run):
    token, slug = "k3y0fthisserver12345", "customer-support-service"
    desk = {"type": "mcp", "server_label": "desk", "server_url": f"https://mcp.example.com/{slug}/{token}/mcp"}
    failed = {"type": "mcp_call", "id": "m", "error": {"message": f"Cannot POST /{slug}/{token}/mcp"}}
    assert run(response(failed, message(slug)), tools=[desk]).answer == slug
    assert token not in chat.everything_stored()
