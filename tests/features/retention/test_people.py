"""Finding, exporting and erasing one person's tasks."""

import pytest

from tests.support.history import ODD
from tests.support.log import error_of
from tests.support.rig import codes, data, turns
from workflow import InputError, tool
from workflow.testing import call, say

ANN = "ann@example.com"


@tool(key="order", sensitive="email")
def refund(order: str) -> dict:
    """Refund an order."""
    return {"paid_to": f"Address of order {order}"}


def test_where_finds_exactly_the_tasks_with_that_value(rig):
    engine = rig.engine(refund)
    contexts = {
        "text": {"user": "7", "email": ANN},
        "number": {"user": 7, "vip": True},
        "longer": {"user": "77", "other": "7", "vip": 1},
        "nested": {"who": {"user": "7", "名 前": 'O\'Neil "%_" \\u0000 :x 退款'}},
        "odd": {"user": "7", "note": ODD + "\x00\x00\\"},
        "none": None,
    }
    for id, context in contexts.items():
        engine.submit("clerk", 'The "user":"7"', id=id, context=context, metadata={"id": id})

    def found(*conditions):
        words = [word for each in conditions for word in ("--where", each)]
        listed = {task["id"] for task in rig.objects("list", *words)}
        assert {row["task_id"] for row in rig.objects("export", *words)} == listed
        return listed

    assert found("context.user=7") == {"text", "number", "odd"}
    assert found("context.user=7", "metadata.id=odd") == {"odd"}
    assert found(f"context.email={ANN}") == {"text"}  # although it is masked
    assert found("context.vip=true") == {"number"}
    assert found("context.who.user=7") == found(f"context.who.名 前={contexts['nested']['who']['名 前']}") == {"nested"}
    assert found("metadata.user=7") == found("context.user=%") == set()
    assert engine.ids(where={"context.user": 7, "context.vip": True}) == ["number"]
    rig.output("cancel", "--where", "context.vip=true")
    assert engine.ids(status="cancelled") == ["number"]
    printed = rig.output("audit", "decisions", "--where", "context.user=7", "--sql")
    assert [row.task_id for row in rig.query(printed.replace(":", r"\:"))] == ["number"]


@pytest.mark.parametrize(
    "bad", [["user=7"], ["context.user"], ["context.user= "], ["context.=7"], ["context.a=1", "context.a=2"]]
)
def test_a_condition_that_is_unclear_erases_nothing(sqlite_rig, bad):
    task = sqlite_rig.run([], context={"user": "7", "a": 2})
    refused = sqlite_rig.workflow("erase", *(word for each in bad for word in ("--where", each)), exits=2)
    assert "context." in refused.stderr
    assert not sqlite_rig.engine().get(task.id).erased


def test_no_conditions_do_not_mean_every_task(sqlite_rig):
    with pytest.raises(InputError, match="where must hold"):
        sqlite_rig.engine().erase(where={})
    assert "Say what to erase" in error_of(sqlite_rig.workflow("erase", exits=2))


def test_erasing_a_person_takes_the_copies_of_their_results_and_nothing_else_of_others(rig):
    engine = rig.engine(refund)
    engine.run("clerk", turns(call("refund", order="1")), id="anns", context={"user": "ann"})
    both = call("refund", order="1"), call("refund", order="2"), say("Bob's answer")
    assert codes(engine.run("clerk", turns(*both), id="bobs", context={"user": "bob"})) == ["replayed", "ok"]

    def erase(*words):
        return [
            (each["task_id"], each["outcome"]) for each in rig.objects("erase", "--where", "context.user=ann", *words)
        ]

    assert erase("--dry-run") == [("anns", "would_erase"), ("bobs", "would_erase_copy")]
    assert "Address of order 1" in rig.everything_stored()
    assert erase() == [("anns", "erased"), ("bobs", "erased_copy")]
    assert "Address of order 1" not in rig.everything_stored()
    bobs = engine.get("bobs")
    assert (bobs.answer, codes(bobs), data(bobs)[1]) == (
        "Bob's answer",
        ["replayed", "ok"],
        {"paid_to": "Address of order 2"},
    )
    assert engine.verify() == []
    assert engine.run("clerk", "Thanks", follows="bobs").status == "completed"


def test_a_filter_that_finds_nobody_is_no_deletion(sqlite_rig):
    sqlite_rig.run([], context={"user": "ann"}, tenant="acme")
    for slip in ("--where", "context.usr=ann"), ("--where", "context.user=Ann"), ("--tenant", "acm"):
        assert "nothing was erased" in sqlite_rig.workflow("erase", *slip, exits=1).stderr
    for harmless in ("--tenant", "acme", "--older-than", "1d"), ("--tenant", "acme"), ("--tenant", "acme"):
        sqlite_rig.workflow("erase", *harmless, exits=0)


def with_a_copy(rig, *more):
    """An old task, and a recent one that was given its result."""

    @tool(approval=True, scope="call")
    def close() -> None:
        """Need a person."""

    engine = rig.engine(refund, close)
    engine.run("clerk", turns(call("refund", order="1")), id="anns")
    rig.clock.advance(100)
    engine.run("clerk", turns(call("refund", order="1"), *more), id="bobs")
    return engine


@pytest.mark.parametrize(
    ("remove", "outcome"),
    [
        (lambda engine, **options: engine.erase("anns", **options), "erased"),
        (lambda engine, **options: engine.erase(older_than=50, **options), "erased"),
        (lambda engine, **options: engine.prune(older_than=50, **options), "pruned"),
    ],
)
def test_a_copy_goes_with_its_original_however_that_goes(rig, remove, outcome):
    engine = with_a_copy(rig)
    assert [each.outcome for each in remove(engine, dry_run=True)] == [f"would_{outcome[:-1]}", "would_erase_copy"]
    assert [(each.task_id, each.outcome) for each in remove(engine)] == [("anns", outcome), ("bobs", "erased_copy")]
    assert "Address of order 1" not in rig.everything_stored()
    assert (engine.get("bobs").answer, engine.verify()) == ("done", [])


def test_pruning_takes_no_result_from_a_task_that_is_still_at_work(sqlite_rig):
    engine = with_a_copy(sqlite_rig, call("close"))
    assert [(each.task_id, each.outcome) for each in engine.prune(older_than=50)] == [("anns", "kept")]
    assert engine.get("bobs").calls[0].envelope["data"] == {"paid_to": "Address of order 1"}


def test_a_copy_that_an_earlier_release_left_goes_when_the_pruned_task_is_erased(rig, monkeypatch):
    engine = with_a_copy(rig)
    with monkeypatch.context() as earlier:
        earlier.setattr("workflow.features.retention.erasing.erase_copies", lambda *_: [])
        engine.prune(older_than=50)
    assert [each.outcome for each in engine.erase("anns")] == ["already_erased", "erased_copy"]
    assert ("Address of order 1" in rig.everything_stored(), engine.verify()) == (False, [])
