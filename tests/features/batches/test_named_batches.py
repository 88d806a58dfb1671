"""A batch's name, limits and pause are in the log, so they bind workers that never saw its command."""

import json
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.log import invoke
from tests.support.refunds_app import support
from tests.support.rig import Rig, turns
from tests.support.waiting import eventually
from workflow import DefinitionError, InputError, NotFound, tool
from workflow.common.clock import Clock
from workflow.testing import Reply, call, say

PRICES = {"input": 10_000, "output": 0}  # a dollar for each response below
slow = pytest.mark.slow
both = pytest.mark.parametrize("database", ["sqlite", pytest.param("postgres", marks=slow)], indirect=True)


async def a_dollar(turn):
    return Reply(say("done"), usage={"input_tokens": 100, "output_tokens": 0})


def rows(count, name="r", **fields):
    return [{"id": f"{name}{n}", "input": f"{name}{n}"} | fields for n in range(count)]


def asked(rig):
    return [request["input"][0]["content"] for request in rig.requests]


@pytest.fixture
def rig(log_url):
    with Rig(log_url, a_dollar, clock=Clock()) as rig:
        yield rig


def engine_of(rig, *tools, **options):
    return rig.open(rig.agent(*tools, **{"prices": PRICES} | options))


def two_workers(rig, *tools, concurrency=2):
    engines = [engine_of(rig, *tools) for _ in range(2)]
    for working in [rig.meanwhile(each.work, until_idle=True, concurrency=concurrency) for each in engines]:
        working.result()


@pytest.mark.slow
@both
@pytest.mark.parametrize(("limit", "code"), [({"max_cost": 5}, "COST_LIMIT"), ({"token_budget": 500}, "TOKEN_LIMIT")])
def test_a_budget_binds_every_process_and_is_passed_only_by_what_is_in_flight(rig, limit, code):
    engine = engine_of(rig)
    engine.batch("clerk", rows(20), name="march", submit_only=True, **limit)
    engine.submit("clerk", "alone", id="alone")
    two_workers(rig)
    [batch] = engine.batches()
    assert 5 <= batch.counts["completed"] == batch.cost == len(rig.requests) - 1 <= 5 + 3
    assert (batch.status, engine.get("alone").status, engine.stats().queue_depth) == ("over_budget", "completed", 0)

    assert {task.status for task in engine.resume()} == {"queued"}
    assert (engine.last_stop.code, len(rig.requests)) == (code, batch.cost + 1)
    again = engine.batch("clerk", rows(20), name="march")
    assert (again.stop.code, again.tokens) == (code, 0)
    again = engine.batch("clerk", rows(20), name="march", **{name: 4 * value for name, value in limit.items()})
    assert (again.counts, again.cost, again.stop) == ({"completed": 20}, 20, None)
    assert engine.batches()[0].status == "finished"


@both
@pytest.mark.parametrize("rate", [{"requests_per_minute": 1200}, {"tokens_per_minute": 120_000}], ids=["rpm", "tpm"])
@slow
def test_a_rate_binds_all_workers_together(rig, rate):
    engine = engine_of(rig)
    engine.batch("clerk", rows(1, "first"), name="march")  # so that it is known what a response uses
    engine.batch("clerk", rows(9), name="march", submit_only=True, **rate)
    began = time.time()
    two_workers(rig, concurrency=8)
    times = rig.column("SELECT at FROM workflow_steps WHERE kind = 'request' ORDER BY at")[1:]
    assert len(times) == 9
    assert all(at - began >= (number - 1.2) * 0.05 for number, at in enumerate(times))


@both
@slow
def test_concurrency_binds_workers_and_the_command_together(rig):
    running, most = set(), []

    @tool(effect="read")
    def look() -> None:
        """Look."""
        running.add(threading.get_ident())
        time.sleep(0.03)
        most.append(len(running))
        running.discard(threading.get_ident())

    rig.server.script = [call("look"), say("done")]
    worker = engine_of(rig, look)
    worker.batch("clerk", rows(8), concurrency=2, submit_only=True)
    working = rig.meanwhile(worker.work, until_idle=True)
    assert engine_of(rig, look).batch("clerk", rows(8), concurrency=2).counts == {"completed": 8}
    working.result()
    assert (len(most), max(most) <= 2) == (8, True)


@both
def test_a_pause_lets_the_running_tool_finish_and_starts_nothing_more(rig):
    latch, entered = rig.latch(), []

    @tool(scope="task")
    def refund(step: int) -> None:
        """Refund."""
        entered.append(step)
        latch.hold()

    rig.server.script = [call("refund", step=1), call("refund", step=2), say("done")]
    engine = engine_of(rig, refund)
    running = rig.meanwhile(engine.batch, "clerk", rows(2), name="march", concurrency=1)
    latch.wait()
    assert [engine.pause("march", by="ana", reason="Outage"), engine.pause("march")] == [True, False]
    time.sleep(0.55)
    latch.open()
    assert (running.result().stop.code, entered, len(rig.requests)) == ("BATCH_PAUSED", [1], 1)
    engine.work(until_idle=True)
    assert engine.batch("clerk", rows(2), name="march").stop.code == "BATCH_PAUSED"
    assert (engine.batches()[0].status, len(rig.requests)) == ("paused", 1)

    engine.unpause("march", by="ana")
    engine.work(until_idle=True)
    assert (engine.counts(batch="march"), sorted(entered), engine.verify()) == ({"completed": 2}, [1, 1, 2, 2], [])
    decisions = [(row["action"], row["reason"]) for row in engine.audit("decisions")]
    assert decisions == [("pause", "Batch march. Outage"), ("unpause", "Batch march.")]
    with pytest.raises(NotFound, match="workflow batches"):
        engine.pause("april")


@both
def test_priority_goes_first_and_then_batches_and_tenants_take_turns(rig):
    engine = engine_of(rig)
    engine.batch("clerk", rows(1, "low"), name="low", priority=-1, submit_only=True)
    engine.batch("clerk", rows(3, "a", tenant="a") + rows(1, "b", tenant="b"), name="big", submit_only=True)
    engine.submit("clerk", "single")
    engine.submit("clerk", "urgent", priority=5)
    engine.work(until_idle=True, concurrency=1)
    order = [text.rstrip("012") for text in asked(rig)]
    assert order == ["urgent", "a", "single", "b", "a", "a", "low"]


def test_a_task_stays_queued_until_its_time(sqlite_rig):
    engine, began = sqlite_rig.engine(), sqlite_rig.clock.now()
    engine.submit("clerk", turns(), id="later", not_before=timedelta(hours=0.2))
    assert engine.stats().queue_depth == 0
    engine.run("clerk", turns(), id="soon", not_before=datetime.fromtimestamp(began + 60, UTC))
    assert engine.get("later").status == "queued"
    engine.work(until_idle=True)
    times = sqlite_rig.column("SELECT at FROM workflow_steps WHERE kind = 'request' ORDER BY at")
    assert [at - began for at in times] == pytest.approx([60, 720], abs=0.01)
    for bad in ({"not_before": datetime(2030, 1, 1)}, {"not_before": 5}, {"priority": 1.5}, {"priority": 101}):
        with pytest.raises(InputError, match=next(iter(bad))):
            engine.submit("clerk", turns(), **bad)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_max_cost_that_could_not_be_kept_is_refused_or_holds_the_batch(rig):
    with pytest.raises(DefinitionError, match="no price is known"):
        engine_of(rig, prices=None, model="my-own").batch("clerk", rows(3), max_cost=1)
    engine = engine_of(rig, prices=None, model="gpt-5")
    assert (engine.batches(), engine.counts()) == ([], {})
    engine.batch("clerk", rows(3), name="march", submit_only=True)
    with pytest.raises(InputError, match="belongs to the batch march"):
        engine.batch("clerk", rows(3), name="april", max_cost=1, continue_=True)

    rig.server.script = [Reply(say("done"), fields={"model": "my-own"})]
    summary = engine.batch("clerk", rows(3), name="march", max_cost=1, concurrency=1)
    assert (summary.stop.code, summary.cost, len(rig.requests)) == ("COST_LIMIT", None, 1)


def test_the_command_says_how_to_get_past_a_max_cost(shop, monkeypatch):
    monkeypatch.setenv("WORKFLOW_APP", "tests.support.refunds_app")
    monkeypatch.setattr(support, "prices", PRICES)
    path = shop.folder / "march.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows(2)))
    said = shop.output("batch", path, "--max-cost", "0.01", exits=3)
    assert "higher --max-cost" in said and "same command" not in said


def test_the_commands_name_list_pause_filter_and_cancel_a_batch(shop, monkeypatch):
    monkeypatch.setenv("WORKFLOW_APP", "tests.support.refunds_app")
    monkeypatch.setattr(support, "prices", {"input": 1, "output": 1})
    path = shop.folder / "march.jsonl"
    path.write_text("".join(json.dumps(row | {"tenant": "acme"}) + "\n" for row in rows(2)))
    said = shop.output("batch", path, "--max-cost", "$5", "--limit", 1)
    assert "Batch march.jsonl has cost $0.0" in said
    shop.output("batch", path, "--submit-only")
    shop.output("batch", path, "--submit-only", "--prefix", "april-", "--priority", 3)
    assert "workflow unpause april-" in shop.output("pause", "april-")
    header, april, march = shop.output("batches").splitlines()
    assert (april.split()[:4], march.split()[:4]) == (
        ["april-", "paused", "2", "0"],
        ["march.jsonl", "active", "2", "1"],
    )
    assert april.endswith("priority 3") and march.endswith("max $5.00") and "COST" in header

    cost = shop.objects("batches")[1]["cost"]
    assert [task["cost"] for task in shop.objects("list", "--batch", "march.jsonl")] == [None, cost]
    [day] = shop.objects("audit", "costs", "--batch", "march.jsonl")
    assert (day["tenant"], day["responses"], day["cost"]) == ("acme", 2, cost)
    assert shop.objects("audit", "costs", "--batch", "april-") == []
    assert "batch march.jsonl" in shop.output("show", "r0")
    shop.output("cancel", "--batch", "april-")
    assert [batch["counts"]["cancelled"] for batch in shop.objects("batches")] == [2, 0]


@slow
def test_a_budget_and_a_rate_hold_beside_a_standing_worker_in_another_process(shop):
    path = shop.folder / "in.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows(300)))
    shop.start("worker")
    eventually(lambda: shop.objects("stats")[0]["live_workers"])
    assert shop.start("batch", path, "--token-budget", 1000, "--requests-per-minute", 120).wait() == 3
    time.sleep(1.5)
    [batch] = shop.objects("batches")
    used = [each["usage"]["total_tokens"] for each in shop.server.generations]
    assert (batch["status"], batch["tokens"]) == ("over_budget", sum(used))
    assert 1000 <= sum(used) < 1000 + 2 * max(used)


@both
def test_another_app_with_the_same_default_name_neither_lifts_a_batchs_limits_nor_takes_them_on(rig):
    engine, other = engine_of(rig), engine_of(rig, name="triage")
    engine.batch("clerk", rows(3), token_budget=100, delivery="batch", submit_only=True)
    engine.pause("rows")
    for count in (1, 2):
        assert other.batch("triage", rows(count, "x")).counts == {"completed": count}
    found = {batch.name: (batch.tokens_left, batch.delivery) for batch in engine.batches()}
    assert found == {"rows": (100, "batch"), "rows (triage)": (None, None)}


@both
def test_a_limit_that_is_left_out_stays_until_it_is_lifted(rig, tmp_path):
    engine = engine_of(rig)
    limits = {"concurrency": 1, "requests_per_minute": 60_000, "tokens_per_minute": 10**9, "priority": 7}
    engine.batch("clerk", rows(4), token_budget=200, max_cost=9, submit_only=True, **limits)
    summary = engine.batch("clerk", rows(4), output=tmp_path / "out.csv")
    assert (summary.stop.code, len(rig.requests)) == ("TOKEN_LIMIT", 2)
    assert engine.batches()[0].to_json().items() >= (limits | {"tokens_left": 0, "max_cost": 9}).items()

    assert engine.batch("clerk", rows(4), lift_limits=True, concurrency=2).counts == {"completed": 4}
    lifted = dict.fromkeys(["requests_per_minute", "tokens_per_minute", "tokens_left", "max_cost"])
    assert engine.batches()[0].to_json().items() >= (lifted | {"concurrency": 2, "priority": 7}).items()


def test_a_spent_token_budget_does_not_advise_a_command_that_would_stop_again(shop, monkeypatch):
    monkeypatch.setenv("WORKFLOW_APP", "tests.support.refunds_app")
    path = shop.folder / "in.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows(3)))
    invoke("batch", path, "--submit-only", "--token-budget", 1, "--concurrency", 1)
    said = invoke("batch", path, exits=3).stdout
    assert "--lift-limits" in said
    assert "same command" not in said
    assert "3 completed" in invoke("batch", path, "--lift-limits").stdout


def test_old_ids_under_a_new_name_are_refused_and_a_renamed_file_is_not(rig, tmp_path):
    engine = engine_of(rig)
    engine.batch("clerk", rows(2), name="march")
    for dry_run in (True, False):
        with pytest.raises(InputError, match=r"(?s)2 of the 3 rows .* batch 'march'.*--prefix"):
            engine.batch("clerk", rows(3), name="april", dry_run=dry_run)
    assert [batch.name for batch in engine.batches()] == ["march"]

    (tmp_path / "copy.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(2)))
    assert engine.batch("clerk", tmp_path / "copy.jsonl").of_other_batches == {"march": 2}
    assert engine.batch("clerk", rows(3), name="late", continue_=True).new == 1
    assert engine.batch("clerk", rows(3), name="april", prefix="april-").new == 3
    assert len(rig.requests) == 6
