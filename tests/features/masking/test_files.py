"""A file or an image is shown as its type, size and digest, and the model is sent all of it."""

import base64
import hashlib
import json

import pytest

from tests.features.masking.test_masking import everything_shown
from tests.support.rig import codes, turns
from workflow import File, Image, Pending, tool
from workflow.features.masking.files import with_files_described
from workflow.testing import call, say

PDF, PNG = b"%PDF a payslip " * 9, b"\x89PNG\r\n a passport" * 9


def encoded(content):
    return base64.b64encode(content).decode()


def described(kind, content):
    return f"[{kind}, {len(content)} bytes, sha256 {hashlib.sha256(content).hexdigest()}]"


@pytest.mark.parametrize("sensitive", [(), "card"])
@pytest.mark.parametrize("effect", ["write", "transactional"])
def test_a_result_its_replay_and_an_input_are_described(sqlite_rig, tmp_path, sensitive, effect):
    @tool(key="order", effect=effect, sensitive=sensitive)
    def scan(order: str) -> dict:
        """Scan an order's papers."""
        return {"card": "4242-4242", "papers": [File(PDF), Image(PNG)]}

    (path := tmp_path / "given.pdf").write_bytes(given := b"%PDF a contract " * 9)
    rig, engine = sqlite_rig, sqlite_rig.engine(scan)
    rig.server.script = lambda turn: call("scan", order="1") if turn.number < 2 else say("done")
    assert codes(engine.run("clerk", "Scan", files=[path], id="t")) == ["ok", "replayed"]

    shown = everything_shown(rig)
    for content in PDF, PNG, given:
        assert encoded(content) in json.dumps(rig.requests[-1])
        assert [command for command, text in shown.items() if encoded(content)[:40] in text] == []
    for text in shown["export", "operations"], shown["export", "calls"], shown["show", "t", "--full"]:
        assert described("application/pdf", PDF) in text and described("image/png", PNG) in text
    assert described("application/pdf", given) in shown["export", "steps"]
    assert engine.verify() == []


def test_a_file_that_is_delivered_or_given_to_a_queued_task_is_described(rig):
    @tool(key="order")
    def sign(order: str) -> Pending:
        """Wait for a signature."""
        return Pending(timeout=10**6)

    engine = rig.engine(sign)
    engine.submit("clerk", turns(call("sign", order="1")), id="t")
    engine.resume()
    engine.deliver(engine.get("t").calls[0].operation_id, result=File(PDF))
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{encoded(PNG)}"}
    engine.submit("clerk", [{"role": "user", "content": [part]}])
    assert described("application/pdf", PDF) in rig.output("export", "operations")
    assert described("image/png", PNG) in rig.output("export", "steps")
    assert engine.verify() == []


@pytest.mark.parametrize("content", [encoded(PDF), base64.encodebytes(PDF).decode()])
def test_a_file_given_as_plain_base64_is_described(sqlite_rig, content):
    part = {"type": "input_file", "filename": "payslip.pdf", "file_data": content}
    engine = sqlite_rig.engine()
    engine.submit("clerk", [{"role": "user", "content": [part]}], id="t")
    for text in sqlite_rig.output("export", "steps"), sqlite_rig.output("show", "t", "--json"):
        assert described("no type", PDF) in text and content[:40] not in text
    assert engine.verify() == []


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"data:application/pdf;base64,{base64.encodebytes(PDF).decode()}", described("application/pdf", PDF)),
        ("data:text/plain;charset=utf-8;base64,YQ", described("text/plain;charset=utf-8", b"a")),
        ("data:image/png;base64,Y", "***"),
        ("data:image/png;base64,退款", "***"),
        ("https://example.com/a;base64,.png", "https://example.com/a;base64,.png"),
    ],
)
def test_odd_content_is_described_or_hidden_and_a_link_stays(url, shown):
    text = json.dumps({"image_url": url, "next": 1}, ensure_ascii=False)
    assert json.loads(with_files_described(text)) == {"image_url": shown, "next": 1}
    assert json.loads(json.loads(with_files_described(json.dumps(text, ensure_ascii=False))))["image_url"] == shown
