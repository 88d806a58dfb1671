"""A transactional tool's writes commit with its result, or not at all."""

from contextlib import suppress

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from tests.support.rig import PATIENCE, Rig, codes, data, turns
from workflow import DecisionRefused, ToolContext, ToolError, tool
from workflow.testing import call

CREDIT = call("credit", order_id="42")
# Real seconds. Connecting counts against them.
TIMEOUT = 0.5


class Base(DeclarativeBase):
    pass


class Credit(Base):
    __tablename__ = "credits"
    attempt: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
def rig(rig):
    rig.query("CREATE TABLE credits (attempt INTEGER NOT NULL)")
    return rig


def insert(ctx):
    ctx.connection.execute(text("INSERT INTO credits VALUES (:attempt)"), {"attempt": ctx.attempt})


def crediting(body, **options):
    @tool(effect="transactional", key="order_id", **options)
    def credit(ctx: ToolContext, order_id: str) -> int:
        body(ctx)
        return ctx.attempt

    return credit


def credits(rig):
    return rig.column("SELECT attempt FROM credits ORDER BY attempt")


def test_the_writes_commit_once_and_the_result_is_replayed(rig):
    task = rig.run([crediting(insert)], CREDIT, CREDIT)
    assert (codes(task), data(task), credits(rig)) == (["ok", "replayed"], [1, 1], [1])


def test_an_exception_or_a_tool_error_rolls_back(rig):
    errors = [KeyError(), ToolError("LIMIT", "Too much"), KeyError()]

    def body(ctx):
        insert(ctx)
        if errors:
            raise errors.pop(0)

    assert (codes(rig.run([crediting(body)], CREDIT, CREDIT)), credits(rig)) == (["LIMIT", "ok"], [4])


ENDINGS = {
    "commit": lambda connection: connection.commit(),
    "rollback": lambda connection: connection.rollback(),
    "close": lambda connection: connection.close(),
    "COMMIT": lambda connection: connection.execute(text("COMMIT")),
    "ROLLBACK": lambda connection: connection.execute(text("ROLLBACK")),
    "driver's commit": lambda connection: connection.connection.driver_connection.commit(),
    "driver's rollback": lambda connection: connection.connection.driver_connection.rollback(),
}


def test_a_tool_that_commits_fails_and_leaves_nothing(rig):
    def body(ctx):
        insert(ctx)
        ctx.connection.commit()

    assert (codes(rig.run([crediting(body)], CREDIT)), credits(rig)) == (["TOOL_EXECUTION_FAILED"], [])


def test_however_a_tool_tries_to_end_its_transaction_it_commits_whole_or_not_at_all(rig):
    def body(ctx):
        insert(ctx)
        for ending in ctx.context["endings"]:
            with suppress(Exception):
                ENDINGS[ending](ctx.connection)
            with suppress(Exception):
                insert(ctx)
                inserted.append(ending)

    engine = rig.engine(crediting(body, max_attempts=1))
    for endings in [*([name] * 2 for name in ENDINGS), ["ROLLBACK", "COMMIT"], ["rollback", "commit"]]:
        inserted = []
        task = engine.run("clerk", turns(call("credit", order_id=str(endings))), context={"endings": endings})
        assert (endings, len(credits(rig))) == (endings, 1 + len(inserted) if codes(task) == ["ok"] else 0)
        rig.query("DELETE FROM credits")


def test_a_swallowed_error_never_reports_success_for_writes_that_were_lost(rig):
    def body(ctx):
        insert(ctx)
        with suppress(DBAPIError):
            ctx.connection.execute(text("INSERT INTO credits VALUES (NULL)"))

    task = rig.run([crediting(body)], CREDIT)
    # An error aborts a whole transaction on Postgres, and only its statement on SQLite.
    expected = (["ok"], [1]) if rig.url.startswith("sqlite") else (["TOOL_EXECUTION_FAILED"], [])
    assert (codes(task), credits(rig)) == expected


def test_an_error_that_makes_sqlite_roll_back_is_not_followed_by_autocommit(sqlite_url):
    def body(ctx):
        with suppress(DBAPIError):
            ctx.connection.execute(text("INSERT OR ROLLBACK INTO credits VALUES (NULL)"))
        insert(ctx)

    with Rig(sqlite_url) as rig:
        rig.query("CREATE TABLE credits (attempt INTEGER NOT NULL)")
        assert (codes(rig.run([crediting(body)], CREDIT)), credits(rig)) == (["TOOL_EXECUTION_FAILED"], [])


def test_a_savepoint_lets_a_tool_survive_an_error(rig):
    def body(ctx):
        with suppress(DBAPIError), ctx.connection.begin_nested():
            insert(ctx)
            ctx.connection.execute(text("INSERT INTO credits VALUES (NULL)"))
        insert(ctx)

    assert (codes(rig.run([crediting(body)], CREDIT)), credits(rig)) == (["ok"], [1])


def test_an_orm_sessions_commit_joins_the_tools_transaction(rig):
    def body(ctx):
        with Session(ctx.connection) as session:
            session.add(Credit(attempt=ctx.attempt))
            session.commit()
        if ctx.attempt == 1:
            raise KeyError

    assert (codes(rig.run([crediting(body)], CREDIT)), credits(rig)) == (["ok"], [2])


def test_a_tool_that_hangs_past_its_timeout_holds_nothing_up_and_can_never_commit(rig):
    latch, woke, hung = rig.latch(), rig.latch(), []

    def body(ctx):
        insert(ctx)
        if not hung:
            hung.append(ctx.attempt)
            latch.hold()
            with suppress(Exception):
                insert(ctx)
            woke.reached.set()

    engine = rig.engine(crediting(body, timeout=TIMEOUT, max_attempts=20))
    task = engine.run("clerk", turns(CREDIT))
    latch.open()
    woke.wait()
    engine.run("clerk", turns())
    assert credits(rig) == data(task) != hung


def test_a_statement_that_runs_past_the_timeout_is_stopped(rig):
    stopped = rig.latch()

    def body(ctx):
        try:
            insert(ctx)
            ctx.connection.execute(
                text("WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT max(n) FROM r")
            )
        finally:
            stopped.reached.set()

    task = rig.run([crediting(body, timeout=TIMEOUT, max_attempts=1)], CREDIT)
    stopped.wait()
    assert (codes(task), credits(rig)) == (["TOOL_EXECUTION_FAILED"], [])


def test_a_commit_that_its_worker_never_reported_is_not_run_again(rig):
    latch = rig.latch()
    engine = rig.engine(crediting(insert), probe=lambda point: "the tool's commit" in point and latch.hold())
    rig.run_until(latch, engine, CREDIT)
    assert (data(rig.successor(crediting(insert)).resume()[0]), credits(rig)) == ([1], [1])


def test_a_commit_that_is_reported_as_an_error_is_not_run_again(rig):
    def lose_the_reply(point):
        if "the tool's commit" in point:
            raise ConnectionError

    task = rig.engine(crediting(insert), probe=lose_the_reply).run("clerk", turns(CREDIT))
    assert (data(task), credits(rig)) == ([1], [1])


def test_a_frozen_workers_transaction_cannot_commit_after_a_successors(_schema_url):
    def body(ctx):
        insert(ctx)
        if ctx.attempt == 1:
            latch.hold()

    with Rig(_schema_url) as rig:
        rig.query("CREATE TABLE credits (attempt INTEGER NOT NULL)")
        latch = rig.latch()
        held = rig.run_until(latch, rig.engine(crediting(body)), CREDIT)
        successor = rig.successor(crediting(body))
        with pytest.raises(DecisionRefused, match="transactional"):
            successor.resolve(rig.column("SELECT operation_id FROM workflow_audit_operations")[0], applied=1)
        assert data(successor.resume()[0]) == [2]
        latch.open()
        held.result(PATIENCE)
    assert credits(rig) == [2]


def test_concurrent_tools_lose_no_update(rig):
    def body(ctx):
        ctx.connection.execute(text("UPDATE credits SET attempt = attempt + 1"))

    rig.query("INSERT INTO credits VALUES (0)")
    engines = [rig.engine(crediting(body)) for _ in range(2)]
    calls = [call("credit", order_id=str(number // 2)) for number in range(12)]
    running = [rig.meanwhile(engines[number % 2].run, "clerk", turns(each)) for number, each in enumerate(calls)]
    assert sorted(codes(each.result(PATIENCE))[0] for each in running) == ["ok"] * 6 + ["replayed"] * 6
    assert credits(rig) == [6]


def test_foreign_keys_hold_for_a_tools_writes(rig):
    rig.query("CREATE TABLE orders (id INTEGER PRIMARY KEY)")
    rig.query("CREATE TABLE notes (order_id INTEGER REFERENCES orders (id))")
    task = rig.run([crediting(lambda ctx: ctx.connection.execute(text("INSERT INTO notes VALUES (7)")))], CREDIT)
    assert (codes(task), rig.query("SELECT * FROM notes")) == (["TOOL_EXECUTION_FAILED"], [])
