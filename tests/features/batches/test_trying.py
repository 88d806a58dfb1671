"""Trying a file before paying for it: a limit, and a rehearsal."""

import csv
import json
import os
from contextlib import closing

import pytest

from tests.support.log import invoke
from tests.support.refunds import records, write_rows
from tests.support.refunds_app import support
from tests.support.rig import turns
from workflow import Engine, InputError, ToolContext, tool
from workflow.testing import call, say


@pytest.fixture
def shop(new_shop):
    write_rows("in.jsonl", "abcde")
    return new_shop


def test_a_limit_runs_the_next_rows_and_leaves_nothing_for_workers(shop):
    first = invoke("batch", "in.jsonl", "--limit", "2", "--output", "out.jsonl")
    assert "5 rows: 2 completed, 3 not run." in first.stdout
    assert [each["status"] for each in records("out.jsonl")] == ["completed"] * 2 + ["not_run"] * 3
    invoke("worker", "--until-idle")
    assert shop.refunded() == ["a", "b"]
    invoke("batch", "in.jsonl", "--limit", "2")
    assert shop.refunded() == ["a", "b", "c", "d"]
    invoke("batch", "in.jsonl", "--submit-only")
    assert "5 completed" in invoke("batch", "in.jsonl", "--limit", "2").stdout


@pytest.mark.slow
def test_a_limit_holds_for_rows_that_are_stored_already(shop):
    invoke("batch", "in.jsonl", "--submit-only")
    assert "2 completed" in invoke("batch", "in.jsonl", "--limit", "2").stdout
    assert shop.refunded() == ["a", "b"]


@pytest.mark.slow
def test_a_rehearsal_creates_no_log_and_the_real_run_then_does_everything(shop):
    script = shop.server.script
    shop.server.script = lambda turn: say("done") if turn.outputs else script(turn)
    before = set(os.listdir())
    said = invoke("batch", "in.jsonl", "--rehearse").stdout
    assert "Would be done: 5" in said
    assert 'r4  refund {"order_id":"e"}' in said.replace("r4 refund", "r4  refund")
    assert (shop.refunded(), set(os.listdir())) == ([], before)

    invoke("batch", "in.jsonl", "--limit", "1")
    shown = json.loads(invoke("batch", "in.jsonl", "--rehearse", "--limit", "2", "--json").stdout)
    assert (shown["rows"], shown["pending"], shown["estimated_tokens"]) == (2, 4, 2 * shown["tokens"])
    invoke("batch", "in.jsonl")
    assert shop.refunded() == list("abcde")


@pytest.mark.parametrize("hidden", [(), pytest.param(["order"], marks=pytest.mark.slow)], ids=["plain", "sensitive"])
def test_a_rehearsal_says_what_a_real_run_would_do_and_changes_no_row(rig, tmp_path, hidden):
    paid, read = [], []

    @tool(key="order", approval=lambda ctx, order, cents: cents > 100, sensitive=hidden)
    def refund(order: str, cents: int) -> str:
        """Refund an order."""
        paid.append(order)
        return "receipt"

    @tool(effect="transactional", scope="call")
    def book(ctx: ToolContext) -> None:
        """Write to the books."""
        paid.append("books")

    @tool(effect="read")
    def look(order: str) -> str:
        """Look an order up."""
        read.append(order)
        return "found"

    engine = rig.open(rig.agent(refund, book, look, prices={"input": 1, "output": 2}))
    engine.run("clerk", turns(call("refund", order="done", cents=5)))
    asked = [("new1", 5), ("new1", 5), ("done", 5), ("DONE", 5), ("huge", 500)]
    rows = [{"input": turns(call("refund", order=order, cents=cents))} for order, cents in asked]
    rows += [{"input": turns(call("look", order="x"), call("book"))}, {"input": turns()}]
    tables = [f"SELECT * FROM workflow_{name}" for name in ("tasks", "steps", "operations", "batches", "keyed_tools")]
    before, output = [rig.query(each) for each in tables], tmp_path / "out.csv"

    found = engine.batch("clerk", rows, rehearse=True, limit=6, concurrency=1, output=output).rehearsal

    assert (paid, read, [rig.query(each) for each in tables]) == (["done"], ["x"], before)
    assert [each.would for each in found.calls[:3] + found.calls[4:]] == [
        "run",
        "replay",
        "replay",
        "ask_approval",
        "run",
    ]
    assert found.calls[3].would == "block_as_lookalike"
    assert found.calls[0].arguments == {"order": "***" if hidden else "new1", "cents": 5}
    assert found.estimated_cost == pytest.approx(found.cost * 7 / 6)
    assert found.cost > 0
    written = list(csv.DictReader(output.read_text(encoding="utf-8-sig").splitlines()))
    assert {(row["status"], row["effects_made"]) for row in written} == {("rehearsed", "")}
    assert written[5]["effects_rehearsed"] == "would run: book {}"
    assert ("new1" in output.read_text()) != bool(hidden)

    other = [{"input": turns(call("refund", order="done", cents=6))}]
    assert [each.would for each in engine.batch("clerk", other, rehearse=True).rehearsal.calls] == ["refuse"]


def test_a_rehearsal_keeps_to_the_most_that_may_be_spent(sqlite_rig):
    engine = sqlite_rig.open(sqlite_rig.agent(prices={"input": 1e6, "output": 1e6}))
    summary = engine.batch("clerk", [{"input": turns()}] * 5, rehearse=True, max_cost=1, concurrency=1)
    assert (summary.stop.code, len(sqlite_rig.requests)) == ("COST_LIMIT", 1)
    assert summary.rehearsal.estimated_cost == pytest.approx(5 * summary.rehearsal.cost)


def test_a_rehearsal_lets_no_mcp_server_write(sqlite_rig):
    server = {"type": "mcp", "server_label": "shop", "server_url": "https://shop.example", "require_approval": "never"}
    engine = sqlite_rig.open(sqlite_rig.agent(server))
    engine.batch("clerk", [{"input": turns()}], rehearse=True)
    assert [body["tools"][0]["require_approval"] for body in sqlite_rig.requests] == ["always"]


@pytest.mark.parametrize("option", ["dry_run", "submit_only"])
def test_a_rehearsal_is_neither_a_dry_run_nor_a_submission(shop, option):
    refused = invoke("batch", "in.jsonl", "--rehearse", f"--{option.replace('_', '-')}", exits=2)
    with closing(Engine([support], shop.url)) as engine, pytest.raises(InputError, match="stores nothing") as raised:
        engine.batch(support, "in.jsonl", rehearse=True, **{option: True})
    assert (refused.stderr, shop.server.requests) == (f"Error: {raised.value}\n", [])
