"""Logs made for one test each: crashed, huge, or full of odd names."""

import subprocess
from contextlib import contextmanager, suppress

import pytest

from tests.ui.serving import serving
from workflow import Agent, Engine, Operator, tool
from workflow.testing import ScriptedServer, SettableClock, call, raw_call, say


@contextmanager
def engine_for(url, script, function, **options):
    with (
        ScriptedServer(script) as server,
        Engine([Agent("a", tools=[function], client=server.client())], url, **options) as engine,
    ):
        yield engine


@tool(key="account", approval=True)
def close(account: str) -> str:
    """Close an account."""
    return "closed"


def test_a_crash_shows_first_as_abandoned_work_and_then_in_the_timeline(database):
    class Crash(Exception):
        pass

    entered, clock = [], SettableClock(skip_waits=True)

    @tool(effect="read")
    def look() -> str:
        """Look."""
        entered.append(1)
        return "seen"

    def dies(point):
        if entered:
            raise Crash

    script = [call("look"), say("Done")]
    with suppress(Crash), engine_for(database, script, look, clock=clock, probe=dies) as engine:
        engine.run("a", "Look", id="t")
    with serving(database, hours_later=1) as site:
        assert "a dead worker held 1" in site.get("/").section("needs")
        clock.advance(120)
        with engine_for(database, script, look, clock=clock) as engine:
            engine.resume()
        page = site.get("/tasks/t")
    assert "Crashes 1, resumed" in page.section("summary")
    assert "crash, resumed after a crash: worker" in page.section("steps")
    assert "Attempt 1: interrupted Attempt 2: ok" in page.section("calls")


@pytest.mark.slow
def test_a_task_of_200_calls_and_huge_texts_comes_in_bounded_pages(sqlite_url):
    @tool(effect="read")
    def fetch(number: int) -> str:
        """Fetch."""
        return "x" * (200_000 if number == 0 else 3000) + f"end of {number}"

    with engine_for(sqlite_url, [[call("fetch", number=n) for n in range(200)], say("y" * 200_000)], fetch) as engine:
        task = engine.run("a", "z" * 200_000, id="big")
    with serving(sqlite_url) as site:
        first, last = site.get("/tasks/big"), site.get("/tasks/big?calls=999&steps=999")
        whole = site.get(first.all('"([^"]*)">Read all of it')[2])
        place = site.ask(f"/find?q={task.calls[-1].call_id}").headers["Location"]
        assert f'id="{place.partition("#")[2]}"' in site.get(place).body
        assert len(site.get("/").body) < 30_000
    assert len(first.body) < 300_000 and len(last.body) < 300_000
    assert "1 to 25 of 200" in first.section("calls") and '{"number": 199}' in last.section("calls")
    assert "x" * 200_000 + "end of 0" in whole.body


def test_a_shell_reads_a_command_as_it_is_meant(sqlite_url, tmp_path):
    id, call_id = '-it\'s $(echo 退款) `x` "y"; z', "c'1\n\x1b\u202e\\ !x"
    with engine_for(sqlite_url, [raw_call("close", '{"account":"a"}', call_id=call_id)], close) as engine:
        engine.run("a", "Close", id=id)
    with serving(sqlite_url) as site:
        approve = site.get("/inbox").commands[0]
    assert approve.isprintable()
    script = f'workflow() {{ printf "%s\\0" "$@"; }}; {approve}'
    words = subprocess.run(["bash", "-c", script], capture_output=True, cwd=tmp_path, check=True).stdout.decode()
    assert words.split("\0") == ["approve", "--call", call_id, "--reason", "", "--db", sqlite_url, "--", id, ""]


def test_many_blocked_tasks_are_counted_and_the_oldest_shown(sqlite_url):
    with engine_for(sqlite_url, lambda turn: call("close", account=turn.input), close) as engine:
        for number in range(5):
            engine.run("a", str(number), id=f"t{number}")
    with serving(sqlite_url) as site:
        page = site.get("/")
        assert page.all('id="need-(t.)') == ["t0", "t1", "t2"]
        assert len(site.get(page.link("2 more like this")).all('id="need-(t.)')) == 5


def test_the_wait_of_an_approved_task_counts_from_its_approval(database):
    clock = SettableClock()
    clock.advance(-86400)
    with (
        engine_for(database, [call("close", account="a")], close, clock=clock) as engine,
        Operator(database) as operator,
    ):
        engine.run("a", "Close", id="old")
        assert operator.stats().oldest_waiting_task is None
        operator.approve("old", by="ops")
        stats = operator.stats()
        assert (stats.queue_depth, stats.oldest_waiting_task) == (1, "old") and stats.oldest_waiting_seconds < 3600
        engine.submit("a", "Close", id="neglected")
        stats = operator.stats()
        assert (stats.queue_depth, stats.oldest_waiting_task) == (2, "neglected")
        assert stats.oldest_waiting_seconds > 80_000
