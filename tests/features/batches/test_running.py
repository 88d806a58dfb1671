import csv

import pytest

from tests.support.refunds import records, write_rows
from tests.support.refunds_app import support
from tests.support.sql import column
from workflow import Agent, Engine, InputError, ToolError, tool
from workflow.testing import call, say

TEMPLATE = "Refund {order}"


@pytest.fixture
def engine(shop):
    with Engine([support], shop.url) as engine:
        yield engine


@pytest.fixture
def sheet(tmp_path):
    def write(*lines, name="orders.csv"):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return write


def test_every_row_runs_once_and_the_output_follows_the_file(shop, database, tmp_path):
    orders = [f"o{n}" for n in range(30, 0, -1)]
    path, output = write_rows(tmp_path / "in.jsonl", orders), tmp_path / "out.jsonl"
    with Engine([support], database) as engine:
        first = engine.batch(support, path, output=output, prefix="june-")
        written, asked = output.read_bytes(), len(shop.server.requests)
        output.unlink()
        second = engine.batch(support, path, output=output, prefix="june-")

    assert (first.new, first.already_done, first.counts) == (30, 0, {"completed": 30})
    assert (second.new, second.already_done, second.tokens) == (0, 30, 0)
    assert [(each["id"], each["answer"]) for each in records(output)] == [
        (f"june-r{n}", order) for n, order in enumerate(orders)
    ]
    assert first.tokens == sum(each["usage"]["total_tokens"] for each in records(output))
    assert (output.read_bytes(), len(shop.server.requests)) == (written, asked)
    assert shop.refunded() == sorted(orders)


def test_columns_become_the_tenant_and_the_context(engine, sheet):
    engine.batch(support, sheet("Order,Tenant,User", "007,acme,u1"), template=TEMPLATE, id_column="order")
    task = engine.get("007")
    assert (task.input, task.tenant, task.context) == ("Refund 007", "acme", {"order": "007", "user": "u1"})


def test_identical_rows_are_separate_tasks_and_sorting_or_renaming_repeats_none(engine, sheet):
    assert engine.batch(support, sheet("order", "a", "b", "a"), template=TEMPLATE).counts == {"completed": 3}
    again = engine.batch(support, sheet("order", "a", "a", "b", name="sorted.csv"), template=TEMPLATE)
    assert (again.new, again.already_done) == (0, 3)


@pytest.mark.parametrize(("later", "new"), [(["b", "c"], 1), (["b"], 0)])
def test_an_overlapping_file_without_ids_needs_continue_once(engine, sheet, later, new):
    engine.batch(support, sheet("order", "a", "b"), template=TEMPLATE)
    path = sheet("order", *later)
    for _ in range(2):  # being refused does not make the file known
        with pytest.raises(InputError, match=r"(?s)had 1 of its \d rows.*--continue.*--prefix"):
            engine.batch(support, path, template=TEMPLATE)
    assert len(engine.ids()) == 2

    summary = engine.batch(support, path, template=TEMPLATE, continue_=True)
    assert (summary.new, summary.already_done) == (new, 1)
    assert engine.batch(support, path, template=TEMPLATE).new == 0


def test_files_that_share_no_row_or_have_ids_are_not_questioned(engine, sheet):
    with_ids = ["id,order", "1,c"], ["id,order", "1,c", "2,d"], ["id,order", "3,c"]
    for lines in (["order", "a"], ["order", "b"], *with_ids):
        assert engine.batch(support, sheet(*lines), template=TEMPLATE, submit_only=True).new == 1


@pytest.mark.parametrize(
    ("before", "after", "template"),
    [
        (["order", "007", "008"], ["order", "7", "8"], TEMPLATE),
        (["order", "007", "123"], ["order", "7", "123"], TEMPLATE),
        (["order", "a", "b"], ["order,note", "a,late", "b,broken"], TEMPLATE),
        (["order", "a", "b"], ["order", "a", "b"], "Please refund {order}"),
        (["id,order", "01,a", "02,b"], ["id,order", "1,a", "2,b"], TEMPLATE),
        (["order", "a", "b"], ["id,order", "1,a", "2,b"], TEMPLATE),
        (["id,order", "1,a", "2,b"], ["order", "a", "b"], TEMPLATE),
    ],
    ids=["resaved", "partly resaved", "column added", "template reworded", "ids resaved", "ids added", "ids removed"],
)
def test_a_file_that_only_looks_new_runs_only_under_a_new_prefix(engine, sheet, before, after, template):
    engine.batch(support, sheet(*before), template=TEMPLATE, submit_only=True)
    for continue_ in (False, True):
        with pytest.raises(InputError, match=r"(?s)would run a second time.*--prefix"):
            engine.batch(support, sheet(*after), template=template, continue_=continue_)
    assert len(engine.ids()) == 2
    assert engine.batch(support, sheet(*after), template=template, prefix="b-", submit_only=True).new == 2


@pytest.mark.parametrize("header", ["order,due", "id,order"])
def test_a_file_that_was_resaved_and_also_edited_repeats_nothing(database, sheet, header):
    before = [header, *(f"{n:05},2025-03-04" for n in range(300))]
    after = [header, *(f"{n},3/4/2025" for n in range(1, 302))]  # one row gone, two added
    with Engine([support], database) as engine:
        engine.batch(support, sheet(*before), template=TEMPLATE, submit_only=True)
        with pytest.raises(InputError, match=r"(?s)Line \d+ looks like the task .*--prefix"):
            engine.batch(support, sheet(*after), template=TEMPLATE, continue_=True, submit_only=True)
        assert len(engine.ids()) == 300


def test_rows_that_differ_in_tenant_or_stand_beside_their_twin_are_new(engine, sheet):
    engine.batch(support, sheet("input,tenant,user", "Remind,a,007"), submit_only=True)
    assert engine.batch(support, sheet("input,tenant,user", "Remind,b,007"), submit_only=True).new == 1
    twins = sheet("input,tenant,user", "Remind,a,7", "Remind,a,007", "Remind,a,9")
    assert engine.batch(support, twins, continue_=True, submit_only=True).new == 2


def test_ids_used_for_other_input_are_reported_by_line_and_nothing_is_stored(shop, engine, sheet):
    engine.submit(support, "Refund a", id="2")
    with pytest.raises(InputError, match="line 3: the id '2' belongs to a task with another 'input'"):
        engine.batch(support, sheet("id,input", "1,Refund a", "2,Refund b"))
    assert engine.ids() == ["2"]
    assert column(shop.url, "SELECT digest FROM workflow_batches") == []


def test_a_row_that_no_task_could_hold_is_reported_by_line(engine, sheet):
    with pytest.raises(InputError, match="line 3: The id must be printable"):
        engine.batch(support, sheet("id,input", "1,Refund a", '"2\n3",Refund b'))
    assert engine.ids() == []


def test_failed_and_blocked_rows_are_grouped_and_are_in_the_output_masked(shop, sheet, tmp_path):
    @tool(key="card", sensitive=["card"], approval=lambda ctx, card: card == "held")
    def charge(card: str) -> dict:
        """Charge a card."""
        raise ToolError("DECLINED", f"{card} was declined")

    script = shop.server.script
    shop.server.script = lambda turn: (
        script(turn) if turn.input == "Refuse" else say("=no") if turn.outputs else call("charge", card=turn.input)
    )
    agent, output = Agent(name="billing", tools=[charge]), tmp_path / "out.csv"
    path = sheet("id,input", "1,Refuse", "2,held", "3,4111-1111", "4,Refuse")
    with Engine([agent], shop.url) as engine:
        summary = engine.batch(agent, path, output=output)
        rows = list(csv.DictReader(output.read_text(encoding="utf-8-sig").splitlines()))
        assert "4111-1111" not in output.read_text()
        engine.approve("2")
        assert engine.batch(agent, path).counts == {"failed": 2, "completed": 2}

    assert {code: (group.count, group.first_id) for code, group in summary.failures.items()} == {
        "MODEL_REFUSED": (2, "1")
    }
    assert (list(summary.blocks), summary.completed_with_tool_errors, summary.unfinished) == (["approval"], 1, 1)
    assert [(row["status"], row["answer"], row["error_code"], row["blocked_reason"]) for row in rows] == [
        ("failed", "", "MODEL_REFUSED", ""),
        ("blocked", "", "", "approval"),
        ("completed", "'=no", "", ""),
        ("failed", "", "MODEL_REFUSED", ""),
    ]
    assert "DECLINED" in rows[2]["tool_errors"]


def test_a_batch_leaves_other_tasks_alone(shop, engine, tmp_path):
    engine.submit(support, "Refund other", id="other")
    engine.batch(support, write_rows(tmp_path / "in.jsonl", ["a"]))
    assert shop.refunded() == ["a"]


def test_a_stopped_batch_still_writes_every_row(shop, engine, tmp_path):
    path, output = write_rows(tmp_path / "in.jsonl", range(250)), tmp_path / "out.jsonl"
    engine.stop()
    summary = engine.batch(support, path, output=output)
    assert summary.stop is engine.last_stop is not None
    assert [(each["id"], each["status"]) for each in records(output)] == [(f"r{n}", "queued") for n in range(250)]
    assert shop.server.requests == []


def test_progress_counts_earlier_runs_once_and_ends_at_the_total(engine, sheet):
    engine.batch(support, sheet("id,input", "1,Refund a", "2,Refuse"))
    heard = []
    summary = engine.batch(support, sheet("id,input", "1,Refund a", "2,Refuse", "3,Refund b"), on_progress=heard.append)
    assert [(each.completed, each.failed, each.blocked) for each in (heard[0], heard[-1])] == [(1, 1, 0), (2, 1, 0)]
    assert heard[-1].tokens == summary.tokens > 0


def test_a_progress_callback_that_raises_does_not_cost_the_run(engine, sheet, caplog):
    assert engine.batch(support, sheet("input", "Refund a"), on_progress=lambda _: 1 / 0).counts == {"completed": 1}
    assert "ZeroDivisionError" in caplog.text
