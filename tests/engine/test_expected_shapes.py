"""Things that a user tries without reading the manual first."""

import json

import pytest
from pydantic import BaseModel

from tests.support.rig import codes, data, turns
from workflow import Agent, DefinitionError, tool
from workflow.testing import call, say

CARD = "4111111111111111"


@tool(key="card", sensitive="card")
def charge(card: str) -> str:
    return "charged"


def test_a_tasks_json_has_what_was_asked_and_what_was_called(sqlite_rig):
    asked = turns(call("charge", card=CARD))
    task = sqlite_rig.engine(charge).run("clerk", asked, thread="chat", context={"user": "u1"}, metadata={"via": "web"})

    found = json.loads(json.dumps(task.to_json()))
    assert [found[name] for name in ("input", "thread", "context", "metadata")] == [
        asked,
        "chat",
        {"user": "u1"},
        {"via": "web"},
    ]
    [made] = found["calls"]
    assert (made["tool"], made["arguments"], made["envelope"]["data"]) == ("charge", {"card": CARD}, "charged")
    for words in (["list"], ["show", task.id]):
        [printed] = sqlite_rig.objects(*words)
        assert (printed["thread"], printed["calls"][0]["tool"], CARD in str(printed)) == ("chat", "charge", False)


def test_an_agent_takes_another_agents_tools_with_the_hosted_ones(sqlite_rig):
    first = Agent("first", tools=[charge, {"type": "web_search"}])
    second = Agent("second", tools=first.tools, client=sqlite_rig.client())

    assert codes(sqlite_rig.open(second).run(second, turns(call("charge", card=CARD)))) == ["ok"]
    assert [each["type"] for each in sqlite_rig.requests[0]["tools"]] == ["function", "web_search"]
    assert Agent("third", tools=dict(first.tools)).tools == {"charge": charge}
    with pytest.raises(DefinitionError, match=r"other\.tools\.values\(\)"):
        Agent("fourth", tools=[*first.tools])


def test_the_command_adds_a_task_to_a_thread(sqlite_rig, tmp_path):
    (app := tmp_path / "talker.py").write_text("from workflow import Agent\ntalker = Agent('talker')")
    sqlite_rig.server.script = lambda turn: say(f"{turn.first_message}, then {turn.input}")

    answers = [sqlite_rig.output("run", text, "--thread", "chat", "--app", app) for text in ("one", "two")]

    assert answers == ["one, then one\n", "one, then two\n"]
    assert len(sqlite_rig.objects("list", "--thread", "chat")) == 2


def test_a_scripts_input_is_the_tasks_own_and_never_the_engines_words(sqlite_rig, tmp_path):
    class Answer(BaseModel):
        text: str

    @tool(key="text", approval=True)
    def send(text: str) -> str:
        return text

    seen = []

    def script(turn):
        seen.append(turn.input)
        return [say({"text": "a"}), call("send", text="b"), say("no JSON"), say({"text": "c"})][turn.number]

    (note := tmp_path / "note.txt").write_text("A note.")
    sqlite_rig.server.script = script
    engine = sqlite_rig.open(sqlite_rig.agent(send, answer=Answer))
    engine.run("clerk", "one", thread="chat")
    task = engine.run("clerk", [{"role": "user", "content": "two"}], files=[note], thread="chat")
    engine.approve(task.id, arguments={"text": "edited"})

    assert (data(engine.wait(task.id)), seen) == (["edited"], ["one", "two", "two", "two"])
