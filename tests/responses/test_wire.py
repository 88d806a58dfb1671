"""What the engine sends is what the installed SDK's parameter types describe."""

import collections.abc
import types
from functools import cache
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

import pytest
from openai.types.responses.response_create_params import ResponseCreateParams
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from workflow import tool
from workflow.testing import (
    Fault,
    call,
    code_interpreter,
    compaction,
    file_search,
    mcp_call,
    reasoning,
    say,
    web_search,
)


@cache
def fields_of(kind):
    return get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Pydantic would not do: it ignores unknown keys here, and never looks inside an Iterable."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        return fits(value, arguments[0])
    if origin in (Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if is_typeddict(kind):
        fields = fields_of(kind)
        required = {name for name, field in fields.items() if get_origin(field) is Required}
        is_shaped = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return is_shaped and all(fits(child, fields[name]) for name, child in value.items())
    if origin is dict:
        return isinstance(value, dict) and all(fits(child, arguments[1]) for child in value.values())
    if origin and issubclass(origin, collections.abc.Iterable):
        return isinstance(value, list) and all(fits(child, arguments[0]) for child in value)
    return isinstance(value, int | float if kind is float else kind)


def test_the_check_can_fail():
    assert fits({"input": [{"role": "user", "content": "Hi"}]}, ResponseCreateParams)
    for body in ({"colour": 1}, {"input": [{"role": "user", "content": 5}]}, {"tools": [{"type": "function"}]}):
        assert not fits(body, ResponseCreateParams)


class Summary(BaseModel):
    text: str


@tool(effect="read", detached=True)
def ponder() -> str:
    """Think it over."""
    return "done"


HOSTED = [
    {"type": "file_search", "vector_store_ids": ["vs_1"]},
    {"type": "web_search"},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "mcp", "server_label": "desk", "server_url": "https://mcp.example.com", "authorization": "a-token"},
]


@pytest.mark.parametrize(
    ("history", "delivery"), [("local", "plain"), ("chain", "stream"), ("conversation", "background")]
)
def test_every_request_fits_the_sdks_types(chat, tmp_path, history, delivery):
    files = [tmp_path / "a.pdf", tmp_path / "b.png"]
    for file in files:
        file.write_bytes(b"content")
    found = [file_search("q", [{"file_id": "f", "text": "t"}]), web_search("q", ["https://example.com"])]
    script = [
        [reasoning("hm"), *found, code_interpreter("1", "1"), say("Wait", "commentary"), call("lookup", order="1")],
        call("ponder"),
        mcp_call("desk", "close"),
        [compaction(), say("not json")],
        say({"text": "done"}),
    ]
    options = {"tools": [*chat.tools, ponder, *HOSTED], "first_tool_choice": "lookup", "instructions": "Be brief"}
    chat.start(script, answer=Summary, history=history, delivery=delivery, **options)
    chat.again(id="t", files=files)
    chat.engine.approve("t", by="operator")
    assert chat.engine.wait("t").answer == Summary(text="done")
    chat.server.inject(Fault.http(400, "invalid_encrypted_content"), Fault.http(400, "context_length_exceeded"))
    assert chat.again(id="next", follows="t").status == "completed"
    for body in chat.server.requests:
        assert [item for item in body["input"] if not fits({"input": [item]}, ResponseCreateParams)] == []
        assert fits(body, ResponseCreateParams)
    posts = [request for request in chat.server.http_requests if request.method == "POST"]
    assert {request.headers["content-type"] for request in posts} == {"application/json"}
