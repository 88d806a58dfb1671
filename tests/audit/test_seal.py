import json
import random
from contextlib import contextmanager
from itertools import product

import pytest
from sqlalchemy import Integer, Text, func, select, text

from tests.features.masking.test_leaks import CARD, mail, note, pay
from tests.features.retention.test_erase import erase_everything
from tests.features.undo.test_undo import GIVE_UP, Seats, failing, give_up, reserve
from tests.support.history import only_on, shop_at
from tests.support.log import error_of
from tests.support.rig import Rig, turns
from tests.support.sql import connect
from workflow import Operator, ToolError
from workflow.audit.seal.digests import DIGEST_CHARS, SEALED, TaskDigests
from workflow.database.guards import restore_guards
from workflow.database.tables import events, operations, steps, tasks
from workflow.testing import call, say

# Workers change these without a step, and so a seal says that it leaves them out.
OF_AN_UNFINISHED_TASK = {"status", "code", "token", "worker", "due_at", "operation_id", "operation_version"}
OF_AN_UNFINISHED_TASK |= {"priority", "wake_at"}
FOR_FINDING_OPERATIONS = {"watched", "plain_likeness", "reference", "reference_likeness", "reference_fields"}


@contextmanager
def as_its_owner(url):
    """Drops the guards, and covers the tracks."""
    with connect(url) as connection:
        for table in steps.name, events.name:
            for change in "update", "delete", *(["replace"] if url.startswith("sqlite") else []):
                connection.execute(
                    text(f"DROP TRIGGER {table}_no_{change}{'' if url.startswith('sqlite') else f' ON {table}'}")
                )
        yield connection
        restore_guards(connection)


@pytest.fixture
def seal(own_history, tmp_path):
    own_history.output("seal", "--output", tmp_path / "seal")
    return tmp_path / "seal"


def other_value(column, value, chance):
    if value is not None and column.nullable and chance.random() < 0.3:
        return None
    if isinstance(column.type, Text):
        place = chance.randrange(len(value or "x"))
        return (
            "x"
            if value is None
            else value[:place] + ("7" if value[place : place + 1] != "7" else "8") + value[place + 1 :]
        )
    return (value or 0) + (1000 if column.primary_key else 1 if isinstance(column.type, Integer) else 0.002)


def changes(connection, chance, rows_for_each_column):
    """Each is a row as it is, a column or None to delete the row, and a new value."""
    for table in SEALED:
        rows = connection.execute(select(table).order_by(*table.primary_key)).mappings().all()
        for column in None, *table.c:
            if table is operations and column is not None and column.name in FOR_FINDING_OPERATIONS:
                continue
            fit = [
                r
                for r in rows
                if not (
                    table is tasks
                    and r.finished_at is None
                    and column is not None
                    and column.name in OF_AN_UNFINISHED_TASK
                )
            ]
            filled = [row for row in fit if column is not None and row[column.name] is not None]
            for number in range(rows_for_each_column):
                row = chance.choice(filled if filled and number % 3 != 1 else fit)
                yield table, row, column, None if column is None else other_value(column, row[column.name], chance)


def check_each_change_is_named(log, seal, seed, rows_for_each_column, share=1.0):
    chance = random.Random(seed)
    with connect(log.url) as connection:
        planned = [each for each in changes(connection, chance, rows_for_each_column) if chance.random() < share]
    missed = []
    with Operator(log.url) as operator:
        assert operator.verify(seal=seal) == []
        for table, row, column, value in planned:

            def is_row(values, table=table):
                return [key == values[key.name] for key in table.primary_key]

            with as_its_owner(log.url) as connection:
                change = table.delete() if column is None else table.update().values({column.name: value})
                connection.execute(change.where(*is_row(row)))
            found = operator.verify(seal=seal)
            task_id = row["id"] if table is tasks else row.get("task_id")
            if not any(each.task_id == task_id for each in found):
                missed.append((table.name, task_id, row.get("seq"), column is not None and column.name, value, found))
            with as_its_owner(log.url) as connection:
                connection.execute(
                    table.delete().where(*is_row({**row, **({} if column is None else {column.name: value})}))
                )
                connection.execute(table.insert().values(dict(row)))
        assert (missed, operator.verify(seal=seal)) == ([], []), f"seed {seed}"


@pytest.mark.slow
@only_on("sqlite", "own_history")
def test_a_sample_of_changed_cells_and_deleted_rows_is_named(own_history, seal):
    check_each_change_is_named(own_history, seal, 1, 1, share=0.1)


@pytest.mark.slow
def test_a_change_to_any_column_and_the_deletion_of_any_row_is_named(own_history, tmp_path):
    own_history.output("erase", "flaky", "--reason", "Asked")
    with Rig(own_history.url) as rig:
        rig.run(
            [mail, note, pay],
            call("mail", text=CARD),
            call("note", text=CARD),
            call("pay", order="1", card=CARD),
            context={"a": 1},
        )
        rig.run([mail, note, pay], call("mail", text="hello"), context={"old": 1})
    own_history.output("prune", "--older-than", "0s", "--where", "context.old=1")
    own_history.output("seal", "--output", tmp_path / "seal")
    on_sqlite = own_history.url.startswith("sqlite")
    check_each_change_is_named(own_history, tmp_path / "seal", 2, 2 if on_sqlite else 1, share=1 if on_sqlite else 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["x", "[]", "{}"])
def test_a_damaged_row_of_a_task_that_was_masked_again_is_named(log_url, tmp_path, damage):
    with Rig(log_url) as rig:
        calls = call("mail", text=CARD), call("note", text=CARD), call("pay", order="1", card=CARD)
        task = rig.run([mail, note, pay], *calls)
    with Operator(log_url) as operator:
        operator.seal(tmp_path / "seal")
        with connect(log_url) as connection:
            rows = connection.execute(select(steps)).mappings().all()
        for row, name in product(rows, ("content", "masked", "first_shown", "facts")):
            if row[name] == damage:
                continue
            for value, expected in (damage, {task.id}), (row[name], set()):
                with as_its_owner(log_url) as connection:
                    connection.execute(steps.update().where(steps.c.seq == row.seq).values({name: value}))
                assert {each.task_id for each in operator.verify(seal=tmp_path / "seal")} == expected, (row.seq, name)


def test_a_careful_forgery_passes_verify_but_not_the_seal(own_history, seal):
    with as_its_owner(own_history.url) as connection:
        connection.execute(
            steps.update().where(steps.c.task_id == "approval", steps.c.kind == "decision").values(actor="cfo")
        )
        raised = {name: func.replace(steps.c[name], "900", "9") for name in ("content", "masked")}
        connection.execute(
            steps.update().where(steps.c.task_id == "conflict", steps.c.kind == "function_call").values(raised)
        )
        connection.execute(steps.delete().where(steps.c.task_id == "flaky"))
        connection.execute(tasks.delete().where(tasks.c.id == "flaky"))
        connection.execute(text("DROP VIEW workflow_audit_validations"))
        connection.execute(text("CREATE VIEW workflow_audit_validations AS SELECT 1 AS ok"))
    assert own_history.output("verify") == ""
    found = {(each["code"], each["task_id"]) for each in own_history.objects("verify", "--seal", seal, exits=1)}
    assert found == {("changed", "approval"), ("changed", "conflict"), ("removed", "flaky"), ("changed", None)}


@pytest.mark.slow
def test_work_erasing_pruning_and_upgrading_after_a_seal_raise_nothing(own_history, seal):
    with shop_at(own_history.url) as shop:
        engine, seals = shop.engine, [seal]

        def finish():
            engine.approve("awaiting")
            engine.retry("refused")
            shop.clock.advance(3600)
            engine.resolve(engine.get("unknown").blocked.operation_id, applied={"token": "tok_found"})
            engine.resume()

        for number, work in enumerate(
            [
                finish,
                lambda: own_history.output("db", "upgrade"),
                lambda: engine.erase("applied", "late", "effects", reason="Asked"),
                lambda: erase_everything(shop),
                lambda: engine.prune(older_than=0),
            ]
        ):
            work()
            assert [engine.verify(seal=each) for each in seals[:1] + seals[1:][-1:]] in ([[]], [[], []]), number
            engine.seal(next_seal := seal.with_name(f"seal-{number}"))
            seals.append(next_seal)
    assert "Since then, erased: 0. Pruned: 25." in own_history.workflow("verify", "--seal", seal, exits=0).stderr


@pytest.mark.slow
def test_masking_again_and_erasing_a_copy_after_a_seal_raise_nothing(log_url, tmp_path):
    script = [
        [call("mail", text=CARD), call("note", text=CARD)],
        say(f"Sent {CARD}"),
        call("pay", order="1", card=CARD),
        say("Paid"),
    ]
    with Rig(log_url, script) as rig:
        engine = rig.engine(mail, note, pay)
        engine.run("clerk", CARD, id="first", context={"user": "ann"})
        engine.run("clerk", CARD, id="copy")
        engine.seal(tmp_path / "seal")
        assert CARD in rig.output("export", "operations")
        engine.run("clerk", "Pay", follows="first", context={"user": "ann"})
        assert (CARD in rig.output("export", "operations"), engine.verify(seal=tmp_path / "seal")) == (False, [])
        assert "erased_copy" in [each.outcome for each in engine.erase(where={"context.user": "ann"})]
        assert engine.verify(seal=tmp_path / "seal") == []


def test_a_seal_of_a_sensitive_value_confirms_no_guess_at_it(sqlite_rig, tmp_path):
    sqlite_rig.engine(pay).submit("clerk", turns(CARD), id="a")
    sqlite_rig.engine(pay).submit("clerk", turns(CARD), id="b")
    sqlite_rig.output("seal", "--output", tmp_path / "seal")
    one, other = json.loads((tmp_path / "seal").read_text().splitlines()[1])["rows"]
    assert TaskDigests(*one).steps[0][DIGEST_CHARS:] != TaskDigests(*other).steps[0][DIGEST_CHARS:]


@only_on("sqlite", "own_history")
def test_a_seal_that_is_damaged_missing_or_in_the_way_is_refused(own_history, seal):
    whole = seal.read_bytes()
    assert "exists" in error_of(own_history.workflow("seal", "--output", seal, exits=2))
    assert "Cannot write" in error_of(own_history.workflow("seal", "--output", seal / "x", exits=2))
    assert "Cannot read" in error_of(own_history.workflow("verify", "--seal", seal.with_name("none"), exits=2))
    damaged = {
        "cut short": whole[:-200],
        "or changed": whole.replace(b"refund", b"refunD"),
        "not a seal": b"\xff[",
        "is not a": b"",
    }
    for said, content in damaged.items():
        seal.write_bytes(content)
        assert said in error_of(own_history.workflow("verify", "--seal", seal, exits=2))
    seal.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n") + b"\r\n")
    own_history.output("verify", "--seal", seal)


def test_an_undo_that_is_tried_again_after_a_seal_raises_nothing(sqlite_rig, tmp_path):
    seats = Seats(failing("before release", ToolError("CLOSED", "The desk is closed.")))
    engine = sqlite_rig.engine(seats.reserve, give_up)
    engine.run("clerk", turns(reserve("a"), GIVE_UP))
    engine.seal(tmp_path / "seal")
    (undo,) = engine.ids(status="failed", code="TOOL_FAILED")
    engine.retry(undo)
    assert (engine.wait(undo).status, engine.verify(seal=tmp_path / "seal")) == ("completed", [])
