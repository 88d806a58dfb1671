"""Rates are checked only from below: a slow machine can stretch a wait, but never shorten it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.refunds import model, records, write_rows
from tests.support.refunds_app import support
from tests.support.sql import column
from workflow import Agent, Engine, ToolError, tool
from workflow.features.limits.pacing import PROVIDER_OUTAGE_PATIENCE_SECONDS, THROTTLE_PATIENCE_SECONDS, Pacer
from workflow.testing import Fault, Reply, SettableClock, say

slow = pytest.mark.slow


@pytest.fixture
def rows(tmp_path):
    return lambda count: write_rows(tmp_path / "in.jsonl", range(count))


def costing(tokens, item):
    return Reply(item, usage={"input_tokens": tokens, "output_tokens": 0})


def request_times(shop):
    return column(shop.url, "SELECT at FROM workflow_steps WHERE kind = 'request' ORDER BY at")


def test_requests_per_minute_spaces_out_all_tasks(shop, rows):
    shop.server.script = [say("ok")]
    with Engine([support], shop.url, requests_per_minute=600) as engine:
        assert engine.batch(support, rows(9)).counts == {"completed": 9}
    times = request_times(shop)
    assert times[-1] - times[0] >= 0.7


def test_tokens_per_minute_follows_what_responses_really_used(shop, rows):
    shop.server.script = [costing(20_000, say("ok"))]
    with Engine([support], shop.url, tokens_per_minute=6_000_000) as engine:
        assert engine.batch(support, rows(5), concurrency=1).counts == {"completed": 5}
    times = request_times(shop)
    assert times[-1] - times[0] >= 0.7


def test_one_429_holds_back_the_other_tasks(shop, rows):
    shop.server.script = [say("ok")]
    shop.server.inject(Fault.http(429, "rate_limit_exceeded", retry_after=1.2))  # long enough to give up its slot
    with Engine([support], shop.url) as engine:
        assert engine.batch(support, rows(3), concurrency=1).counts == {"completed": 3}
    first, second, *_ = request_times(shop)
    assert second - first >= 1.1


def test_429s_do_not_use_up_a_tasks_attempts(shop, rows):
    shop.server.script = [say("ok")]
    shop.server.inject(*[Fault.http(429, "rate_limit_exceeded", retry_after=0.01)] * 6)
    with Engine([support], shop.url) as engine:
        assert engine.batch(support, rows(1)).counts == {"completed": 1}
    assert len(shop.server.requests) == 7


@pytest.mark.parametrize(
    ("fault", "most_requests"),
    [
        (Fault.http(429, "insufficient_quota"), 8),
        (Fault.http(401, "invalid_api_key"), 8),
        (Fault.http(404, "model_not_found"), 8),
        pytest.param(Fault.http(503), 60, marks=slow),
        pytest.param(Fault.drop(), 60, marks=slow),
    ],
    ids=["quota", "key", "model", "overloaded", "gone"],
)
def test_a_fault_that_would_hit_every_row_stops_the_run_and_fails_none(shop, rows, tmp_path, fault, most_requests):
    shop.server.script = lambda turn: model(turn) if len(shop.server.requests) <= 10 else fault
    path, output = rows(30), tmp_path / "out.jsonl"
    with Engine([support], shop.url) as engine:
        stopped = engine.batch(support, path, output=output, concurrency=4)
        assert stopped.stop.code == "MODEL_UNAVAILABLE"
        assert len(shop.server.requests) <= 10 + most_requests
        assert set(stopped.counts) <= {"completed", "queued", "waiting"}
        assert len(records(output)) == 30
        shop.server.script = model
        finished = engine.batch(support, path)
    assert (finished.counts, finished.stop) == ({"completed": 30}, None)
    assert shop.refunded() == sorted(map(str, range(30)))


def test_a_short_outage_is_waited_out(shop, rows):
    shop.server.inject(*[Fault.http(503)] * 4)
    with Engine([support], shop.url) as engine:
        summary = engine.batch(support, rows(4))
    assert (summary.counts, summary.stop) == ({"completed": 4}, None)


@slow
def test_one_row_that_always_breaks_the_provider_fails_alone(shop, rows):
    shop.server.script = lambda turn: Fault.http(500) if turn.input == "Refund 0" else model(turn)
    with Engine([support], shop.url) as engine:
        summary = engine.batch(support, rows(10), concurrency=2)
    assert (summary.counts, list(summary.failures)) == ({"completed": 9, "failed": 1}, ["MODEL_UNAVAILABLE"])


def test_a_provider_that_takes_a_minute_to_fail_is_still_found_to_be_down():
    now = 1000.0
    pacer = Pacer(None, None, lambda: now)
    for wave in range(2):
        assert None not in [pacer.admit_at_once() for _ in range(3)]
        now += 60
        lasted = max(pacer.failed(f"{wave}-{n}") for n in range(3))
        now += 2
    assert pacer.is_down
    assert lasted > PROVIDER_OUTAGE_PATIENCE_SECONDS

    now += 3600  # what failed long before a run says nothing about it
    pacer.admit_at_once()
    assert (pacer.failed("later"), pacer.is_down) == (0, False)


def test_nothing_but_429s_outlasts_the_patience_even_at_a_low_rate():
    now = 1000.0
    pacer = Pacer(2, None, lambda: now)
    for _ in range(6):
        assert pacer.admit_at_once() is not None
        lasted = pacer.throttled(None)
        now += 30
    assert lasted > THROTTLE_PATIENCE_SECONDS


def test_waking_late_neither_lowers_the_rate_nor_exceeds_it():
    now = 1000.0
    pacer, admitted = Pacer(6000, None, lambda: now), 0
    while now < 1060:
        while pacer.admit_at_once() is not None:
            admitted += 1
        now += 0.03
    assert 5990 <= admitted <= 6001


@pytest.mark.parametrize(
    ("trouble", "concurrency"),
    [("raises", 1), pytest.param("raises", 8, marks=slow), pytest.param("hangs", 8, marks=slow)],
)
def test_a_tool_that_keeps_failing_stops_the_run_before_it_blocks_every_row(shop, rows, trouble, concurrency):
    entered, broken = [], True

    @tool(key="order_id", timeout=1 if trouble == "hangs" else 60)
    async def refund(order_id: str) -> dict:
        """Refund an order."""
        entered.append(order_id)
        if broken:
            await asyncio.sleep(60 if trouble == "hangs" else 0)
            raise ConnectionError
        return {"refunded": order_id}

    agent, path = Agent(name="support", tools=[refund]), rows(30)
    with Engine([agent], shop.url, clock=SettableClock(skip_waits=concurrency == 1)) as engine:
        stopped = engine.batch(agent, path, concurrency=concurrency)
    assert stopped.stop.code == "TOOL_PAUSED"
    # Five to notice, those in flight by then, and three trials.
    assert stopped.counts["blocked"] <= len(entered) <= 5 + concurrency - 1 + 3
    if trouble == "raises":  # closing an engine waits for a hung tool
        before = len(entered)
        with Engine([agent], shop.url, clock=SettableClock(skip_waits=concurrency == 1)) as engine:
            engine.resume()
            assert (engine.last_stop.code, len(entered)) == ("TOOL_PAUSED", before + 1)
    lost, broken = len(entered), False
    with Engine([agent], shop.url, clock=SettableClock(skip_waits=concurrency == 1)) as engine:
        assert engine.batch(agent, path, concurrency=concurrency).counts == {"completed": 30 - lost, "blocked": lost}
    assert len(entered) == len(set(entered)) == 30


@pytest.mark.slow
@pytest.mark.parametrize(("error", "failing", "blocked"), [(ConnectionError(), 6, 6), (ToolError("NO", "No"), 12, 0)])
def test_a_tool_that_recovers_or_only_refuses_does_not_stop_the_run(shop, rows, error, failing, blocked):
    entered = []

    @tool(key="order_id")
    def refund(order_id: str) -> None:
        """Refund an order."""
        entered.append(order_id)
        if len(entered) <= failing:
            raise error

    shop.server.script = lambda turn: say("ok") if turn.outputs else model(turn)
    agent = Agent(name="support", tools=[refund])
    with Engine([agent], shop.url, clock=SettableClock(skip_waits=True)) as engine:
        summary = engine.batch(agent, rows(12), concurrency=1)
    assert (summary.stop, summary.counts["blocked"], summary.counts["completed"]) == (None, blocked, 12 - blocked)


def test_a_tools_concurrency_is_capped_across_tasks(shop, rows):
    inside, most = 0, 0

    @tool(key="order_id", concurrency=2)
    async def refund(order_id: str) -> dict:
        """Refund an order."""
        nonlocal inside, most
        inside += 1
        most = max(most, inside)
        # Stays until every task has its call, so that without a cap all would be here together.
        while len(column(shop.url, "SELECT seq FROM workflow_steps WHERE kind = 'function_call'")) < 8 or most < 2:
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.02)
        inside -= 1
        return {"refunded": order_id}

    agent = Agent(name="support", tools=[refund])
    with Engine([agent], shop.url) as engine:
        assert engine.batch(agent, rows(8)).counts == {"completed": 8}
    assert most == 2


def test_a_runs_token_budget_stops_it_with_every_paid_response_kept(shop, rows):
    shop.server.script = lambda turn: costing(100, model(turn))
    with Engine([support], shop.url) as engine:
        stopped = engine.batch(support, rows(12), concurrency=2, token_budget=500)
        assert (stopped.stop.code, stopped.failures) == ("TOKEN_LIMIT", {})
        assert 500 <= stopped.tokens <= 600
        assert engine.batch(support, rows(12), lift_limits=True).counts == {"completed": 12}
    assert len(shop.server.requests) == 24


def test_a_tasks_token_budget_fails_that_task_before_its_next_effect(shop, rows):
    shop.server.script = lambda turn: costing(1000 if turn.input == "Refund 1" else 10, model(turn))
    agent = Agent(name="support", tools=support.tools.values(), token_budget=500)
    with Engine([agent], shop.url) as engine:
        summary = engine.batch(agent, rows(3))
    assert (summary.failures["TOKEN_LIMIT"].first_id, summary.counts["completed"]) == ("r1", 2)
    assert shop.refunded() == ["0", "2"]


def test_a_deadline_counts_from_a_tasks_first_request_and_not_from_its_submission(shop, rows):
    clock = SettableClock()

    def script(turn):
        if turn.input == "Refund 0":
            clock.advance(1000)
        return model(turn)

    shop.server.script = script
    agent = Agent(name="support", tools=support.tools.values(), deadline=600)
    with Engine([agent], shop.url, clock=clock) as engine:
        summary = engine.batch(agent, rows(2), concurrency=1)
    assert (summary.failures["DEADLINE_EXCEEDED"].first_id, summary.counts["completed"]) == ("r0", 1)
    assert shop.refunded() == ["1"]


def test_many_tasks_wait_on_the_model_at_once_over_a_few_connections(shop, rows, postgres_url):
    shop.server.script = [say("ok")]
    hold = shop.server.hold(120)  # more than an HTTP client's usual pool
    with Engine([support], postgres_url) as engine, ThreadPoolExecutor(1) as thread:
        batch = thread.submit(engine.batch, support, rows(120), concurrency=120)
        try:
            hold.wait()
            others = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
            assert len(column(postgres_url, others)) <= 10
        finally:
            hold.release()
        assert batch.result().counts == {"completed": 120}
