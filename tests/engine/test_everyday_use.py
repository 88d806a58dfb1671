import asyncio
import sqlite3
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from workflow import AsyncEngine, InputError, tool
from workflow.testing import raw_call, say


def test_a_set_in_the_context_is_the_same_submission_in_any_order(chat):
    @dataclass
    class User:
        roles: set

    one, other = {0, 8}, {8, 0}
    assert list(one) != list(other)  # as a set of strings differs between processes
    chat.start([say("done")])
    for ids in (one, other):
        task = chat.again(id="t", context={"allowed": ids, "users": [User(ids)], "path": [2, 1]})
        assert task.context == {"allowed": [0, 8], "users": [{"roles": [0, 8]}], "path": [2, 1]}


def test_a_blocking_lifespan_ends_on_the_thread_where_it_began(chat):
    closed = []

    @contextmanager
    def lifespan():
        connection = sqlite3.connect(":memory:")
        yield
        closed.append(connection.close())

    chat.run([say("done")], lifespan=lifespan)
    chat.engine.close()
    assert closed


def test_a_lifespan_that_fails_to_end_is_a_warning(chat, caplog):
    @contextmanager
    def lifespan():
        yield
        raise OSError("the pool is gone")

    chat.run([say("done")], lifespan=lifespan)
    chat.engine.close()
    assert "the pool is gone" in caplog.text


def test_an_async_engine_refuses_a_second_event_loop(chat):
    engine = AsyncEngine([chat.define([say("done")])], chat.url)
    with asyncio.Runner() as first:
        first.run(engine.run("support", "Help", id="t"))
        try:
            for use in (lambda: engine.run("support", "Help"), lambda: engine.wait("t")):
                with pytest.raises(InputError, match="another event loop"):
                    asyncio.run(asyncio.wait_for(use(), 10))
        finally:
            first.run(engine.close())


def test_blank_arguments_do_only_for_a_tool_that_requires_no_parameter(chat):
    @tool(effect="read")
    def today() -> str:
        return "Monday"

    @tool(scope="call")
    def purge(only: str | None = None) -> None: ...

    @tool(scope="call")
    def pay(order: str) -> None: ...

    script = [raw_call("today", "", "a"), raw_call("purge", "", "b"), raw_call("pay", "", "c"), say("done")]
    task = chat.run(script, tools=[today, purge, pay])
    assert [call.envelope["error"]["code"] for call in task.calls] == [None, None, "INVALID_ARGUMENTS"]
