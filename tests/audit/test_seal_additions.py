"""A mask, an undo or a decision that is added after a seal changes no sealed digest, and is checked by itself."""

import time

import pytest
from sqlalchemy import select

from tests.features.masking.test_leaks import CARD, mail, pay
from tests.support.bookings import Hotel, Seats, release, reserve
from tests.support.rig import turns
from tests.support.sql import connect
from workflow import Pending, tool
from workflow.database.tables import events, operations, steps, tasks
from workflow.features.masking.remasking import first_shown_cell
from workflow.testing import call, say

HOUR = 3600


@tool(key="order", approval=lambda ctx, order, cents: order == "big", effect="transactional")
def refund(order: str, cents: int) -> dict:
    """Refund an order."""
    return {"paid": cents}


@tool(key="order")
def sign(order: str) -> Pending:
    """Wait for a webhook."""
    return Pending(timeout=10**6)


def found(rig, seal):
    return {(each["code"], each["task_id"]) for each in rig.objects("verify", "--seal", seal, exits=None)}


@pytest.fixture
def seal(tmp_path):
    return tmp_path / "seal"


@pytest.mark.parametrize("by", ["another effect", "another's undo", "nothing"])
def test_an_operation_that_is_marked_as_undone_is_named(rig, seal, by):
    engine = rig.engine(Seats().reserve)
    kept = engine.run("clerk", turns(reserve("a")), id="kept").calls[0].operation_id
    other, its_undo = (each.operation_id for each in engine.run("clerk", turns(reserve("b"), release("b"))).calls)
    engine.seal(seal)
    forged = {"undo_id": {"another effect": other, "another's undo": its_undo, "nothing": "op_0"}[by]}
    with connect(rig.url) as connection:
        connection.execute(
            operations.update().where(operations.c.id == kept).values(**forged, version=operations.c.version + 1)
        )
    assert found(rig, seal) == {("changed", "kept")}


def test_real_undos_are_not(sqlite_rig, seal):
    hotel = Hotel()
    engine = sqlite_rig.engine(Seats().reserve, hotel.book)
    made = engine.run("clerk", turns(reserve("a"), call("book", trip="a")))
    engine.seal(seal)
    assert len(engine.wait(engine.undo(made.id).id).answer["undone"]) == 2
    assert found(sqlite_rig, seal) == set()


def add_approval(connection, task_id, at):
    task = connection.execute(select(tasks).where(tasks.c.id == task_id)).one()
    call_id = connection.scalar(select(steps.c.call_id).where(steps.c.task_id == task_id, steps.c.call_id.is_not(None)))
    approval = {"kind": "decision", "name": "approve", "actor": "cfo", "at": at, "version": 1, "call_id": call_id}
    connection.execute(steps.insert().values(task_id=task_id, seq=task.last_seq + 1, **approval))
    woken = {"status": "queued", "code": None, "due_at": at, "finished_at": None}
    connection.execute(tasks.update().where(tasks.c.id == task_id).values(last_seq=task.last_seq + 1, **woken))


def test_a_backdated_or_needless_approval_is_named(rig, seal):
    engine, now = rig.engine(refund), time.time()
    for id in "backdated", "real":
        engine.run("clerk", turns(call("refund", order="big", cents=1)), id=id, tenant=id)
    for id in "needless", "event":
        engine.run("clerk", turns(call("refund", order=id, cents=1)), id=id)
    engine.seal(seal)
    engine.approve("real")
    with connect(rig.url) as connection:
        add_approval(connection, "backdated", now - HOUR)
        add_approval(connection, "needless", now)
        connection.execute(events.insert().values(task_id="event", action="approve", actor="cfo", at=now - HOUR))
    assert {(each["code"], each["task_id"]) for each in rig.objects("verify", exits=1)} == {
        ("decision", "needless"),
        ("decision", "event"),
    }
    assert {task_id for code, task_id in found(rig, seal) if code == "backdated"} == {"backdated", "event"}
    assert "real" not in {task_id for _, task_id in found(rig, seal)}


def test_old_decisions_that_were_sealed_are_not(rig, seal):
    rig.clock.advance(-HOUR)
    engine = rig.engine(refund)
    engine.run("clerk", turns(call("refund", order="big", cents=1)), id="t")
    engine.approve("t", arguments={"cents": 2})
    engine.wait("t")
    engine.erase("t")
    engine.seal(seal)
    assert found(rig, seal) == set()


def hide(connection, table, value):
    """Masks it as the engine would, which the guards allow."""
    for row in connection.execute(select(table).where(table.c.content.contains(value))).all():
        before = (row.masked, row.message, getattr(row, "trace", None))
        masked = (row.masked or row.content).replace(value, '"***"')
        cell = first_shown_cell(before, (masked, *before[1:]))
        is_row = [key == getattr(row, key.name) for key in table.primary_key]
        if '\\"' not in row.content:
            connection.execute(table.update().where(*is_row).values(masked=masked, first_shown=cell))


@pytest.mark.parametrize("table", [steps, events], ids=["step", "event"])
def test_an_amount_that_is_masked_is_named(rig, seal, table):
    engine = rig.engine(refund, sign, pay)
    engine.submit("clerk", turns(call("refund", order="a", cents=25001), call("sign", order="a")), id="t")
    engine.resume()
    engine.deliver(engine.get("t").calls[1].operation_id, result={"fee": 7003})
    engine.wait("t")
    engine.seal(seal)
    with connect(rig.url) as connection:
        hide(connection, table, "25001" if table is steps else "7003")
        if table is events:
            connection.execute(
                operations.update().where(operations.c.tool == "sign").values(masked_result='{"fee":"***"}')
            )
    assert (found(rig, seal), engine.verify()) == ({("mask", "t")}, [])


def test_a_value_that_a_follow_up_finds_to_be_sensitive_is_only_counted(rig, seal):
    rig.server.script = lambda turn: script.pop(0)
    script = [call("mail", text=CARD), say(f"Sent {CARD}"), call("pay", order="1", card=CARD), say("Paid")]
    engine = rig.engine(mail, pay)
    engine.run("clerk", CARD, id="first")
    engine.seal(seal)
    engine.run("clerk", "Pay", follows="first")
    assert "Masked further: 1." in rig.workflow("verify", "--seal", seal, exits=0).stderr


def test_a_mask_that_an_erased_copy_had_called_for_is_no_breach(sqlite_rig, seal):
    @tool(key="order", sensitive="card", approval=lambda ctx, order: order == "held")
    def look_up(order: str) -> dict:
        """Give an order's card."""
        return {"card": CARD if order == "1" else None}

    engine = sqlite_rig.engine(look_up)
    engine.run("clerk", turns(call("look_up", order="1")), id="maker")
    replies = call("look_up", order="held"), call("look_up", order="1")
    engine.run("clerk", turns(*replies), id="holder", context={"note": CARD})
    engine.seal(seal)
    engine.approve("holder")
    engine.wait("holder")
    engine.erase("maker")
    assert "Masked further: 1." in sqlite_rig.workflow("verify", "--seal", seal, exits=0).stderr
