"""Scripts, histories and hosted tools, through the real SDK."""

import asyncio
import json
import subprocess
import sys
import threading
import urllib.request
from decimal import Decimal

import openai
import pytest
from openai.types.conversations import Conversation, ConversationItemList
from openai.types.responses import CompactedResponse, Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from workflow.testing import (
    Reply,
    ScriptedServer,
    ScriptError,
    call,
    code_interpreter,
    compaction,
    file_search,
    mcp_approval,
    mcp_call,
    raw_call,
    reasoning,
    refuse,
    say,
    web_search,
)

USER = {"role": "user", "content": "first"}
MCP = {"type": "mcp", "server_label": "shop", "server_url": "https://shop.example"}


def ask(client, input="first", **options):
    return client.responses.create(model="m", input=input, **options).to_dict(warnings=False)


def outputs_for(response):
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    return [{"type": "function_call_output", "call_id": item["call_id"], "output": '{"ok": true}'} for item in calls]


def text_of(response):
    return response["output"][-1]["content"][0]["text"]


def describe(turn):
    return say([turn.number, turn.input, turn.last_message])


@pytest.mark.parametrize("history", ["local", "stripped", "chain", "conversation"])
def test_a_list_is_indexed_by_the_replies_in_the_history(server, client, history):
    server.script = [[reasoning(), call("a"), call("b")], call("c"), lambda turn: say([turn.number, turn.outputs])]
    options = {"conversation": client.conversations.create().id} if history == "conversation" else {}
    items = [USER]
    for _ in range(3):
        response = ask(client, items, **options)
        if history in ("chain", "conversation"):
            items = outputs_for(response)
            options = options or {"previous_response_id": None}
            options.update({"previous_response_id": response["id"]} if history == "chain" else {})
        else:
            items = [*items, *response["output"], *outputs_for(response)]
        if history == "stripped":
            items = [item | ({"call_id": "x"} if "call_id" in item else {}) for item in items]
            items = [{k: v for k, v in item.items() if k != "id"} for item in items if item.get("type") != "reasoning"]
    assert json.loads(text_of(response)) == [2, [{"ok": True}] * 3]


def test_a_resent_request_gets_the_same_turn_with_new_ids(server, client):
    server.script = [call("refund", name="x", cents=Decimal("1.5")), say("done")]
    first, second = (client.responses.create(model="m", input="hi", instructions="Be brief") for _ in range(2))
    assert first.output[0].arguments == second.output[0].arguments == '{"name": "x", "cents": "1.5"}'
    assert len({id for r in (first, second) for id in (r.id, r._request_id, r.output[0].id, r.output[0].call_id)}) == 8
    assert first.instructions == "Be brief"
    assert [response["id"] for response in server.generations] == [first.id, second.id]
    assert server.requests == [{"model": "m", "input": "hi", "instructions": "Be brief"}] * 2


def test_replies_with_nothing_between_them_are_counted_and_the_last_entry_repeats(server, client):
    server.script = [say("zero"), describe]
    items = [USER]
    for _ in range(3):
        items += (response := ask(client, items))["output"]
    assert json.loads(text_of(response))[0] == 2


def test_the_turn_survives_compaction_and_a_restart():
    with ScriptedServer([say("zero"), [compaction(), reasoning(), call("a")]]) as server:
        client = openai.OpenAI(base_url=server.base_url, api_key="key", max_retries=0)
        response = ask(client, [USER, *ask(client)["output"], {"role": "developer", "content": "later"}], store=False)
    with ScriptedServer(describe, port=server.port), client:
        response = ask(client, response["output"] + outputs_for(response))
    assert json.loads(text_of(response)) == [2, "first", "later"]


def test_compaction_on_request_shrinks_the_context(server, client):
    server.script = describe
    items = [USER, *ask(client)["output"], {"role": "user", "content": "x" * 900}]
    rule = [{"type": "compaction", "compact_threshold": 200}]
    assert ask(client, items, context_management=rule)["output"][0]["type"] == "compaction"
    assert ask(client, context_management=rule)["output"][0]["type"] == "message"
    window = client.responses.compact(model="m", input=items).to_dict()
    CompactedResponse.model_validate(window)
    assert client.responses.input_tokens.count(model="m", input=items).input_tokens > 200
    server.context_limit = 200
    assert json.loads(text_of(ask(client, [*window["output"], USER]))) == [1, "first", "first"]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("ending", [{}, {"incomplete_reason": "content_filter"}, {"error": "server_error"}])
def test_every_response_and_event_fits_the_sdk_types(server, client, ending, background):
    class Answer(BaseModel):
        total: int

    citation = {"type": "file_citation", "file_id": "file_1", "filename": "a.md", "index": 0}
    items = [
        *(compaction(), reasoning("Thinking"), call("a", x=1), raw_call("b", "{", "fixed", True), refuse("No")),
        *(file_search("q", [{"file_id": "file_1", "text": "t"}]), web_search("q", ["https://a.example"])),
        *(code_interpreter("1", "1"), mcp_approval("shop", "pay"), mcp_call("shop", "look")),
        mcp_call("shop", "look", error={"type": "http_error", "code": 500, "message": "Down"}),
        say(Answer(total=3), "final_answer", [citation]),
    ]
    server.script = [Reply(*items, **ending)]
    options = {
        "tools": [MCP | {"require_approval": "never"}, {"type": "function", "name": "a", "parameters": {}}],
        "include": ["file_search_call.results", "web_search_call.action.sources", "code_interpreter_call.outputs"],
        "conversation": Conversation.model_validate(client.conversations.create().to_dict()).id,
        "background": background,
    }
    events = [event.to_dict() for event in client.responses.create(model="m", input="hi", stream=True, **options)]
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert len(final["output"]) == len(items)
    assert final["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta") == '{"total": 3}'
    assert Response.model_validate(client.responses.retrieve(final["id"]).to_dict()).status == final["status"]
    page = client.conversations.items.with_raw_response.list(options.pop("conversation")).http_response.json()
    assert len(ConversationItemList.model_validate(page).data) == (0 if "error" in ending else len(items) + 1)
    Response.model_validate(ask(client, **options), strict=True)


def test_hosted_results_are_sent_only_when_included(server, client):
    server.script = [[file_search("q", [{"text": "t"}]), web_search("q", ["u"]), code_interpreter("1", "1")]]
    files, web, code = ask(client)["output"]
    assert (files["results"], web["action"].get("sources"), code["outputs"]) == (None, None, None)
    assert ask(client, include=["file_search_call.results"])["output"][0]["results"] == [{"text": "t"}]


def test_an_approved_mcp_call_runs_again_when_resent_but_not_when_replayed(server, client):
    server.script = [[mcp_call("shop", "pay", {"cents": 5}, output="paid"), say("early")], say("done")]
    [request] = ask(client, tools=[MCP])["output"]
    answer = {"type": "mcp_approval_response", "approval_request_id": request["id"], "approve": False}
    ask(client, [USER, request, answer], tools=[MCP])
    assert server.mcp_effects == []
    items = [USER, request, answer | {"approve": True}]
    ask(client, items, tools=[MCP])
    ask(client, [*items, *ask(client, items, tools=[MCP])["output"], USER], tools=[MCP])
    assert [(effect["name"], effect["output"]) for effect in server.mcp_effects] == [("pay", "paid")] * 2
    ask(client, tools=[MCP | {"require_approval": {"never": {"tool_names": ["pay"]}}}])
    assert len(server.mcp_effects) == 3


def test_an_async_call_may_stay_open(server, client):
    server.script = [call("slow"), lambda turn: say([turn.output_for(turn.calls[0]["call_id"])])]
    first = ask(client, tools=[{"type": "function", "name": "slow", "async": True}])
    second = ask(client, previous_response_id=first["id"])
    third = ask(client, outputs_for(first), previous_response_id=second["id"])
    assert (text_of(second), text_of(third)) == ("[null]", '[{"ok": true}]')


def test_unknown_items_and_fields_are_sent_and_taken_back(server, client):
    server.script = [[{"type": "hologram", "depth": 3}, say("a") | {"tone": "warm"}], describe]
    output = ask(client)["output"]
    assert (output[0]["depth"], output[1]["tone"]) == (3, "warm")
    assert json.loads(text_of(ask(client, [USER, *output, USER])))[0] == 1


def test_any_unicode_passes_through(server):
    server.script = lambda turn: say(turn.input)
    text = "退款 \x00 \ud800 \u2028 😀"
    with urllib.request.urlopen(
        f"{server.base_url}/responses", json.dumps({"model": "m", "input": text}).encode()
    ) as r:
        assert text_of(json.load(r)) == text


def test_conversation_items_are_paged_in_both_orders(client):
    items = [{"role": "user", "content": str(number)} for number in range(5)]
    conversation = client.conversations.create(items=items[:2]).id
    client.conversations.items.create(conversation, items=items[2:])
    for order, expected in [("asc", "01234"), ("desc", "43210")]:
        listed = client.conversations.items.list(conversation, order=order, limit=2)
        assert "".join(item.content[0].text for item in listed) == expected


def test_an_azure_client_is_served(server):
    server.api_key = "azure-key"
    with openai.AzureOpenAI(azure_endpoint=server.url, api_key="azure-key", api_version="preview") as client:
        assert text_of(ask(client)) == "done"
    assert server.http_requests[0].path == "/openai/responses"


def test_blocking_and_async_scripts_do_not_stall_each_other(server):
    everyone = threading.Barrier(40, timeout=60)

    async def answer(turn):
        return say(turn.input)

    def block(turn):
        everyone.wait()
        return answer

    async def run():
        async with server.client() as client:
            return await asyncio.gather(*(client.responses.create(model="m", input=str(n)) for n in range(40)))

    server.script = block
    assert [response.output_text for response in asyncio.run(run())] == [str(n) for n in range(40)]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [(lambda turn: 1 / 0, "ZeroDivisionError"), (lambda turn: pytest.fail("Boom"), "Boom"), ("hi", "no output item")],
)
def test_a_broken_script_fails_the_request_and_the_test(entry, cause):
    server = ScriptedServer([entry]).start()
    with openai.OpenAI(base_url=server.base_url, api_key="k") as client, pytest.raises(openai.APIError, match=cause):
        ask(client)
    with pytest.raises(ScriptError, match=cause):
        server.stop()


def test_importing_the_kit_does_not_import_the_sdk():
    code = "import sys, workflow.testing; print('openai' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
