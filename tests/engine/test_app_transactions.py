"""`submit(connection=)`: a task that is stored by the app's own commit, or not at all."""

import sqlite3
from contextlib import ExitStack, closing, contextmanager

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from tests.support.rig import Rig, codes, turns
from tests.support.waiting import eventually
from workflow import Engine, InputError, LogRewound, NotFound, TaskConflict, ToolContext, tool
from workflow.testing import call, say

CARD = "4111111111111111"


@contextmanager
def raw(url, **options):
    """The driver's own connection, with rows that are no tuples."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), **options)
        connection.row_factory = lambda cursor, row: dict(enumerate(row))
    else:
        connection = psycopg.connect(url, row_factory=dict_row, **options)
    with closing(connection):
        yield connection


@contextmanager
def alchemy(url, **options):
    engine = create_engine(url.replace("postgresql://", "postgresql+psycopg://"), **options)
    with ExitStack() as stack:
        stack.callback(engine.dispose)
        yield stack.enter_context(engine.connect())


@contextmanager
def session(url):
    with alchemy(url) as connection, Session(connection.engine) as made:
        yield made


def execute(connection, sql):
    return connection.execute(sql if isinstance(connection, sqlite3.Connection | psycopg.Connection) else text(sql))


@pytest.fixture
def engine(rig):
    engine = rig.engine()
    rig.query("CREATE TABLE orders (id INTEGER)")
    return engine


@pytest.mark.parametrize("connect", [raw, alchemy, session])
def test_the_task_and_the_apps_write_are_stored_together_or_not_at_all(rig, engine, connect):
    with connect(rig.url) as app:
        execute(app, "INSERT INTO orders VALUES (1)")
        assert engine.submit("clerk", turns(), id="lost", connection=app).status == "queued"
        app.rollback()
        task = engine.submit("clerk", turns(), id="kept", context={"order": 2}, connection=app)
        execute(app, "INSERT INTO orders VALUES (2)")
        assert (task.id, task.context, engine.ids()) == ("kept", {"order": 2}, [])
        app.commit()

    engine.work(until_idle=True)
    assert (rig.column("SELECT id FROM orders"), engine.ids(status="completed"), len(rig.requests)) == (
        [2],
        ["kept"],
        1,
    )
    assert engine.verify() == []


@pytest.mark.parametrize("connect", [raw, alchemy])
def test_a_refusal_leaves_the_transaction_usable(rig, engine, connect):
    engine.run("clerk", turns(), id="done")
    with connect(rig.url) as app:
        execute(app, "INSERT INTO orders VALUES (1)")
        assert engine.submit("clerk", turns(), id="done", connection=app).status == "completed"
        with pytest.raises(TaskConflict):
            engine.submit("clerk", "Something else", id="done", connection=app)
        with pytest.raises(NotFound):
            engine.submit("clerk", turns(), follows="nothing", connection=app)
        engine.submit("clerk", turns(), id="next", follows="done", connection=app)
        app.commit()

    assert (rig.column("SELECT id FROM orders"), engine.wait("next").status) == ([1], "completed")


def test_a_write_that_fails_halfway_leaves_no_task_without_its_step(sqlite_rig):
    engine = sqlite_rig.engine()
    with raw(sqlite_rig.url) as app:
        app.execute("CREATE TEMP TRIGGER full BEFORE INSERT ON workflow_steps BEGIN SELECT RAISE(ABORT, 'full'); END")
        with pytest.raises(sqlite3.IntegrityError, match="full"):
            engine.submit("clerk", turns(), connection=app)
        app.commit()

    assert sqlite_rig.query("SELECT id FROM workflow_tasks") == []


def test_the_messages_of_a_thread_keep_their_order_and_their_masks(rig):
    rig.server.script = [say("Noted.")]
    engine = rig.open(rig.agent(mask=[r"\d{16}"]), rig.agent(name="plain"))
    with raw(rig.url) as app:
        first = engine.submit("clerk", f"My card is {CARD}.", thread="chat", connection=app)
        second = engine.submit("plain", f"It is {CARD}, I said.", thread="chat", connection=app)
        app.commit()
    assert CARD not in rig.output("show", second.id)
    engine.work(until_idle=True)

    assert (first.status, second.status, engine.counts()["completed"]) == ("queued", "waiting", 2)
    assert [len(request["input"]) for request in rig.requests] == [1, 3]


@pytest.mark.slow
def test_transactions_that_join_one_thread_at_once_do_not_fork_it(rig, engine):
    def send(number):
        with raw(rig.url) as app:
            engine.submit("clerk", turns(), id=f"m{number}", thread="chat", connection=app)
            app.commit()

    for sent in [rig.meanwhile(send, number) for number in range(12)]:
        sent.result()
    assert sorted(task.status for task in engine.list()) == ["queued", *["waiting"] * 11]
    engine.work(until_idle=True)
    assert ([len(request["input"]) for request in rig.requests], engine.verify()) == ([*range(1, 24, 2)], [])


@pytest.mark.slow
def test_a_standing_worker_takes_the_task_once_it_is_committed(rig, engine):
    worker = rig.engine()
    working = rig.meanwhile(worker.work)
    with raw(rig.url) as app:
        engine.submit("clerk", turns(), id="t", connection=app)
        app.commit()
    eventually(lambda: engine.get("t").status == "completed")
    worker.stop()
    working.result()


def test_a_transactional_tool_can_submit_in_its_own_transaction(rig):
    @tool(effect="transactional", key="order_id")
    def order(ctx: ToolContext, order_id: str) -> str:
        return engine.submit("clerk", turns(), id=f"ship-{order_id}", connection=ctx.connection).id

    engine = rig.engine(order)
    assert codes(engine.run("clerk", turns(call("order", order_id="42")))) == ["ok"]
    assert engine.wait("ship-42").status == "completed"


def test_a_connection_in_no_transaction_is_refused(rig, engine):
    autocommit = {"isolation_level": None} if rig.url.startswith("sqlite") else {"autocommit": True}
    with raw(rig.url, **autocommit) as plain, alchemy(rig.url, isolation_level="AUTOCOMMIT") as wrapped:
        for app in (plain, wrapped):
            with pytest.raises(InputError, match="in no transaction"):
                engine.submit("clerk", turns(), connection=app)
        assert engine.ids() == []
        plain.execute("BEGIN")
        engine.submit("clerk", turns(), id="t", connection=plain)
        plain.execute("COMMIT")
    assert engine.ids() == ["t"]


@pytest.mark.slow
@pytest.mark.parametrize("connect", [raw, alchemy])
@pytest.mark.parametrize("has_log", [False, True])
def test_a_connection_to_another_database_is_refused(rig, engine, postgres_url, tmp_path, connect, has_log):
    for url in (postgres_url, f"sqlite:///{tmp_path}/other.db"):
        if has_log:
            rig.output("db", "upgrade", "--db", url)
        with connect(url) as app:
            with pytest.raises(InputError, match="does not lead to the log"):
                engine.submit("clerk", turns(), connection=app)
            execute(app, "SELECT 1")


@pytest.mark.slow
def test_a_thread_is_refused_where_the_transaction_reads_an_old_snapshot(postgres_url):
    with Rig(postgres_url) as rig, alchemy(postgres_url, isolation_level="REPEATABLE READ") as app:
        engine = rig.engine()
        with pytest.raises(InputError, match="READ COMMITTED"):
            engine.submit("clerk", turns(), thread="chat", connection=app)
        assert engine.submit("clerk", turns(), connection=app).status == "queued"


@pytest.mark.slow
def test_it_needs_no_second_connection_from_a_pooler_that_the_app_has_emptied(pgbouncer_url):
    with Rig(pgbouncer_url) as rig, ExitStack() as stack:
        engine = rig.engine()
        apps = [stack.enter_context(raw(pgbouncer_url, prepare_threshold=None)) for _ in range(3)]
        for app in apps:
            app.execute("SELECT 1")
        for number, app in enumerate(apps):
            engine.submit("clerk", turns(), thread=f"chat-{number}", connection=app)
        for app in apps:
            app.commit()
        assert len(engine.ids()) == 3


def test_no_log_is_made_while_the_app_holds_the_lock(sqlite_rig, tmp_path):
    url = f"sqlite:///{tmp_path}/new.db"
    with raw(url) as app, closing(Engine([sqlite_rig.agent()], url)) as engine:
        app.execute("CREATE TABLE orders (id INTEGER)")
        app.execute("INSERT INTO orders VALUES (1)")
        with pytest.raises(InputError, match="Open the engine before"):
            engine.submit("clerk", turns(), connection=app)


def test_an_engine_opens_an_existing_log_while_the_app_holds_the_lock(sqlite_rig):
    with raw(sqlite_rig.url) as app, closing(Engine([sqlite_rig.agent()], sqlite_rig.url)) as engine:
        app.execute("PRAGMA secure_delete=FAST")
        app.execute("BEGIN IMMEDIATE")
        engine.submit("clerk", turns(), id="t", connection=app)
        app.commit()
        assert (engine.ids(), app.execute("PRAGMA secure_delete").fetchall()) == (["t"], [{0: 2}])


def test_a_rewound_log_takes_no_task(rig, engine):
    rig.query("UPDATE workflow_identity SET evidence = 'It was restored.'")
    with raw(rig.url) as app, pytest.raises(LogRewound):
        engine.submit("clerk", turns(), connection=app)


def test_anything_else_is_refused_by_its_type(sqlite_rig):
    with alchemy(sqlite_rig.url) as app:
        for wrong in (sqlite_rig.url, app.engine):
            with pytest.raises(InputError, match=rf"connection cannot be a \S+\.{type(wrong).__name__} here"):
                sqlite_rig.engine().submit("clerk", turns(), connection=wrong)
