"""`ScriptedServer.from_task`: a run is stored, and then played again on a blank log."""

import asyncio
import itertools
import json
import threading
from contextlib import ExitStack

import pytest

from tests.formats.restoring import restore
from tests.formats.v1 import app as first_app
from tests.formats.v2 import app as second_app
from tests.support.log import Log
from workflow import Agent, AsyncEngine, Caller, Engine, InputError, InvalidAnswer, NotFound, Operator, procedure, tool
from workflow.testing import (
    Fault,
    Reply,
    ScriptedServer,
    ScriptError,
    SettableClock,
    call,
    compaction,
    crash_everywhere,
    mcp_call,
    raw_call,
    reasoning,
    refuse,
    say,
    web_search,
)

pytestmark = pytest.mark.slow

refunds: list[str] = []


@tool(effect="idempotent", key="order_id", idempotency_window=86400, sensitive="card")
def refund(order_id: str, card: str = "") -> str:
    """Refund an order."""
    refunds.append(order_id + card)
    return "refunded"


def no_shouting(answer, task):
    if answer.isupper():
        raise InvalidAnswer("Do not shout.")


MCP = {"type": "mcp", "server_label": "crm", "server_url": "https://crm.example/mcp"}
support = Agent("support", instructions="Help.", tools=[refund, {"type": "web_search"}], validator=no_shouting)
BAD_RUN = [
    [reasoning("Hm."), web_search("policy", ["https://shop.example"]), raw_call("refund", '{"order_id": ', "broken")],
    [reasoning(), call("refund", order_id="42"), call("no_such_tool")],
    say("DONE"),
    say("Done."),
]


@pytest.fixture
def engine_on(tmp_path, monkeypatch):
    """Opens an engine on a blank log, or the given one, whose agents all ask this server."""
    refunds.clear()
    numbers = itertools.count()
    with ExitStack() as stack:

        def open(server, agent, url=None):
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            url = url or f"sqlite:///{tmp_path}/{next(numbers)}.db"
            engine = stack.enter_context(Engine([agent], url, clock=SettableClock(skip_waits=True)))
            engine.prepare()
            return engine

        yield open


@pytest.fixture
def record(engine_on):
    """Runs the tasks t1, t2, ... and returns their engine."""

    def run(agent, script, *inputs, url=None, **options):
        with ScriptedServer(script) as server:
            engine = engine_on(server, agent, url)
            for number, input in enumerate(inputs, 1):
                engine.run(agent, input, id=f"t{number}", **options)
        refunds.clear()
        return engine

    return run


def story(task):
    calls = [(each.call_id, each.tool, each.arguments, each.envelope["error"]) for each in task.calls]
    return task.status, task.answer, task.error and task.error.code, calls, task.items, task.usage, task.cost


def test_a_bad_run_is_played_as_it_was_stored_any_number_of_times(record, engine_on, log_url):
    record(support, BAD_RUN, "Refund 42", url=log_url)
    with Operator(log_url) as operator:
        server = ScriptedServer.from_task(operator, "t1")
    [stored] = server.tasks
    assert (stored.answer, len(stored.tool_errors)) == ("Done.", 2)
    with server:
        for _ in range(2):
            assert story(engine_on(server, support).run(support, stored.input)) == story(stored)
    assert (refunds, len(server.requests), server.rejections) == (["42", "42"], 8, [])


@pytest.mark.parametrize("history", ["local", "chain", "conversation"])
@pytest.mark.parametrize("delivery", ["plain", "stream", "background"])
def test_a_thread_is_played_under_any_history_and_delivery(record, engine_on, history, delivery):
    changed = support.replace(history=history, delivery=delivery)
    script = [*BAD_RUN, say("Once."), call("refund", order_id="43"), say("Twice.")]
    for before, after in ((support, changed), (changed, support)):
        stored = record(before, script, "Refund 42", "More", "More", thread="ann")
        with ScriptedServer.from_task(stored, "t3") as server:
            engine = engine_on(server, after)
            answers = [engine.run(after, each.input, thread="ann").answer for each in server.tasks]
        assert (answers, refunds, server.rejections) == (["Done.", "Once.", "Twice."], ["42", "43"], [])


def test_a_follow_up_can_be_played_alone_and_later_tasks_are_left_out(engine_on):
    with ScriptedServer([say("One."), say("Two."), say("Three.")]) as server:
        stored = engine_on(server, support)
        for id, follows in (("a", None), ("b", "a"), ("c", "b")):
            stored.run(support, f"Say {id}", id=id, follows=follows)
    server = ScriptedServer.from_task(stored, "b").start()
    engine = engine_on(server, support)
    assert [each.id for each in server.tasks] == ["a", "b"]
    assert engine.run(support, "Say b", id="b").answer == "Two."
    assert engine.run(support, "Say c", follows="b").status == "failed"
    with pytest.raises(ScriptError, match=r"an input that no stored task had.* a, b\."):
        server.stop()


@pytest.mark.parametrize("delivery", ["plain", "stream"])
@pytest.mark.parametrize(
    ("last", "code"),
    [
        (refuse("No."), "MODEL_REFUSED"),
        (Reply(say("Half"), incomplete_reason="max_output_tokens"), "RESPONSE_INCOMPLETE"),
        (Reply(error={"code": "invalid_prompt", "message": "No."}), "RESPONSE_FAILED"),
        (reasoning(), "EMPTY_ANSWER"),
        ([raw_call("refund", "{}", "same")] * 2, "DUPLICATE_CALL_ID"),
        ({"type": "function_call", "name": "refund"}, "RESPONSE_FAILED"),
        (Fault.http(400, "bad_thing", "That will not do."), "REQUEST_REJECTED"),
    ],
)
def test_a_task_fails_again_as_it_did(record, engine_on, last, code, delivery):
    stored = record(support, [call("refund", order_id="42"), last], "Refund 42")
    with ScriptedServer.from_task(stored, "t1") as server:
        task = engine_on(server, support.replace(delivery=delivery)).run("support", "Refund 42", id="t1")
    assert story(task) == story(stored.get("t1"))
    assert task.error.code == code
    assert task.error.message.startswith(stored.get("t1").error.message)


def test_a_turn_that_was_tried_again_gives_the_response_that_the_task_went_on_with(engine_on):
    with ScriptedServer([refuse("No.")]) as server:
        stored = engine_on(server, support)
        server.inject(Fault.http(500))
        stored.run(support, "Hi", id="t1")
        server.script = [say("Hello.")]
        stored.retry("t1")
        stored.resume()
    with ScriptedServer.from_task(stored, "t1") as server:
        assert engine_on(server, support).run(support, "Hi").answer == "Hello."


def test_a_hosted_call_that_was_approved_runs_once(engine_on):
    agent = Agent("clerk", tools=[MCP])

    def approved(engine):
        engine.approve(engine.run(agent, "Note it", id="t1").id)
        return engine.resume()[0]

    with ScriptedServer([mcp_call("crm", "note"), say("Noted.")]) as server:
        stored = engine_on(server, agent)
        first = approved(stored)
    with ScriptedServer.from_task(stored, "t1") as server:
        assert approved(engine_on(server, agent)).items == first.items
    assert len(server.mcp_effects) == 1


def test_items_with_no_ids_or_the_same_ids_and_a_compaction_are_told_apart(record, engine_on):
    def bare(order_id):
        return Reply(fields={"output": [raw_call("refund", json.dumps({"order_id": order_id}), "call_0")]})

    def model(turn):
        same_id = Reply(fields={"output": [say("DONE") | {"id": "msg"}]})
        return [bare("1"), bare("2"), same_id, [compaction(), say("Done.") | {"id": "msg"}]][turn.number]

    stored = record(support, model, "Refund")
    with ScriptedServer.from_task(stored, "t1") as server:
        assert (engine_on(server, support).run(support, "Refund").answer, refunds) == ("Done.", ["1", "2"])


def test_an_empty_response_beside_a_detached_tool_is_played(record, engine_on):
    may_end = threading.Event()

    @tool(effect="read", detached=True)
    def slow() -> str:
        """Take long."""
        may_end.wait(60)
        return "late"

    agent = Agent("clerk", tools=[slow, refund])
    first = [call("slow"), call("refund", order_id="1")]
    stored = record(agent, [first, lambda turn: say("Done.") if turn.outputs[1:] else may_end.set() or []], "Go")
    may_end.clear()
    with ScriptedServer.from_task(stored, "t1") as server:
        replay = server.script
        server.script = lambda turn: (turn.outputs and may_end.set()) or replay
        assert engine_on(server, agent).run(agent, "Go").answer == "Done."
    assert [len(each["output"]) for each in server.generations] == [2, 0, 1]


def test_the_code_under_test_may_have_other_instructions_and_tools(record, engine_on):
    stored = record(support, BAD_RUN, "Refund 42")
    changed = support.replace(instructions="Refund nothing.", tools=[])
    with ScriptedServer.from_task(stored, "t1") as server:
        task = engine_on(server, changed).run(changed, "Refund 42")
    assert (task.answer, refunds, len(task.tool_errors)) == ("Done.", [], 3)


def test_asking_for_more_than_was_stored_is_a_script_error(record, engine_on):
    stored = record(support.replace(validator=None), [say("DONE")], "Hi")
    with (
        pytest.raises(ScriptError, match=r"^Task t1 has no stored response after its turn 1"),
        ScriptedServer.from_task(stored, "t1") as server,
    ):
        engine_on(server, support).run(support, "Hi")


writer = Agent("writer", instructions="Write.", tools=[refund])
ask_writer = writer.as_tool()


def test_children_are_played_even_with_their_callers_input(record, engine_on):
    boss = Agent("boss", instructions="Delegate.", tools=[ask_writer])

    def model(turn):
        if turn.body["instructions"] == "Write.":
            return say(f"Wrote {turn.input}") if turn.outputs else call("refund", order_id=turn.input)
        return say("All done.") if turn.outputs else [call("writer", input="Go"), call("writer", input="Other")]

    stored = record(boss, model, "Go")
    changed = boss.replace(instructions="Delegate more.")
    with ScriptedServer.from_task(stored, "t1") as server:
        task = engine_on(server, changed).run(changed, "Go")
    assert [each.envelope["data"]["answer"] for each in task.calls] == ["Wrote Go", "Wrote Other"]
    assert (task.answer, sorted(refunds)) == ("All done.", ["Go", "Other"])


@procedure(tools=[ask_writer])
def drafts(call: Caller, topics: list[str]) -> list[str]:
    return [call(ask_writer, input=topic)["answer"] for topic in topics]


def numbering():
    numbers = itertools.count(1)
    return lambda turn: say(f"Draft {next(numbers)}")


def test_the_agents_under_a_procedure_are_played_and_twins_take_turns(record, engine_on):
    stored = record(drafts, numbering(), {"topics": ["cats", "dogs", "cats"]})
    with ScriptedServer.from_task(stored, "t1") as server:
        for _ in range(2):
            task = engine_on(server, drafts).run(drafts, server.tasks[0].input)
            assert task.answer == ["Draft 1", "Draft 2", "Draft 3"]


def test_another_input_is_played_only_if_one_task_can_be_meant(record, engine_on):
    with ScriptedServer.from_task(record(drafts, numbering(), {"topics": ["cats"]}), "t1") as server:
        assert engine_on(server, drafts).run(drafts, {"topics": ["mice"]}).answer == ["Draft 1"]
    stored = record(drafts, numbering(), {"topics": ["cats", "dogs"]})
    with pytest.raises(ScriptError, match="an input that no stored"), ScriptedServer.from_task(stored, "t1") as server:
        engine_on(server, drafts).run(drafts, {"topics": ["mice"]})


def test_the_script_serves_the_crash_harness(record):
    stored = record(support, BAD_RUN[1:], "Refund 42")
    script = ScriptedServer.from_task(stored, "t1").script
    outcomes = crash_everywhere(support, "Refund 42", script, lambda outcome: None)
    assert [story(each.task) for each in outcomes] == [story(stored.get("t1"))] * len(outcomes)


def test_each_run_of_the_crash_harness_starts_the_twins_afresh(record):
    stored = record(drafts, numbering(), {"topics": ["cats", "cats"]})
    script = ScriptedServer.from_task(stored, "t1").script
    outcomes = crash_everywhere(drafts, {"topics": ["cats", "cats"]}, script, lambda outcome: None)
    with_no_resend = [each.task.answer for each in outcomes if len(each.server.requests) == 2]
    assert with_no_resend == [["Draft 1", "Draft 2"]] * len(with_no_resend) != []


def test_a_task_is_played_through_the_batch_api(record, engine_on):
    stored, patient = record(support, BAD_RUN[1:], "Refund 42"), support.replace(delivery="batch")
    with ScriptedServer.from_task(stored, "t1") as server:
        engine = engine_on(server, patient)
        task = engine.wait(engine.submit(patient, "Refund 42").id)
    assert (task.answer, task.items, server.requests) == ("Done.", stored.get("t1").items, [])


@pytest.mark.parametrize("masked", [False, True])
def test_sensitive_values_are_as_the_operator_gives_them(record, engine_on, sqlite_log_url, masked):
    script = [call("refund", order_id="42", card="4242-4242"), say("Sent to 4242-4242.")]
    record(support, script, "Use 4242-4242", url=sqlite_log_url)
    with Operator(sqlite_log_url, masked=masked) as operator, ScriptedServer.from_task(operator, "t1") as server:
        assert engine_on(server, support).run(support, server.tasks[0].input).status == "completed"
    seen = [refunds, server.requests, *server.generations]
    assert ["4242-4242" in json.dumps(each) for each in seen] == [not masked] * 4


def test_an_async_engine_serves_as_the_operator(record, sqlite_log_url):
    record(support, [say("Hello.")], "Hi", url=sqlite_log_url)

    async def read():
        async with AsyncEngine([], sqlite_log_url) as engine:
            return ScriptedServer.from_task(engine, "t1").tasks

    assert [each.answer for each in asyncio.run(read())] == ["Hello."]


def test_what_cannot_be_played_is_refused_with_its_reason(record):
    stored = record(support, [say("Hello.")], "Hi", "Hi again")
    stored.submit(support, "Later", id="queued")
    stored.erase("t1")
    for source, id, error, words in [
        (stored, "t1", NotFound, "Task t1 was erased"),
        (stored, "queued", NotFound, "No model responded in task queued"),
        (stored, "nothing", NotFound, "There is no task nothing"),
        (stored, stored.get("t2"), InputError, "Give task.id"),
        ("sqlite:///workflow.db", "t2", InputError, "an Operator or an Engine, not a str"),
    ]:
        with pytest.raises(error, match=words):
            ScriptedServer.from_task(source, id)
    stored.prune(older_than=0)
    with pytest.raises(NotFound, match="Task t2 was pruned"):
        ScriptedServer.from_task(stored, "t2")


def readable(task):
    return [item | {"encrypted_content": None} for item in task.items]


@pytest.mark.parametrize("app", [first_app, second_app], ids=["v1", "v2"])
def test_the_tasks_of_released_versions_are_played(app, sqlite_url, engine_on, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    restore(app, sqlite_url)
    Log(sqlite_url).output("db", "upgrade")
    played = 0
    with Operator(sqlite_url) as operator, ScriptedServer() as server:
        # With no tools, each call is answered with an error, and the model goes on as it did.
        engine = engine_on(server, Agent("any", max_turns=50))
        for task in operator.list():
            try:
                replay = ScriptedServer.from_task(operator, task.id)
            except NotFound:
                assert task.erased or not task.state.responses, task.id
                continue
            if task.status == "completed":
                server.script = replay.script
                for each in replay.tasks:
                    again = engine.run("any", each.input, thread=task.id)
                    while again.blocked:  # on a hosted call
                        again = engine.resume([engine.approve(again.id).id])[0]
                assert (again.status, readable(again)) == ("completed", readable(task)), task.id
                played += 1
    assert played > 0
