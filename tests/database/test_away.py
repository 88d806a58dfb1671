"""A database that is away, read-only, locked or silent never costs a result in hand, and a signal ends the wait."""

import logging
import signal
import subprocess

import pytest
from sqlalchemy import make_url, text

from tests.support.desk import Desk
from tests.support.payments import REFUND, Payments, pay_before
from tests.support.proxy import Proxy
from tests.support.rig import PATIENCE, Rig, codes
from tests.support.sql import connect, query
from tests.support.waiting import eventually
from workflow import DatabaseError, Operator
from workflow.database import outages
from workflow.wiring import store_at

pytestmark = pytest.mark.slow
IMPATIENT = """
from workflow.cli.main import start
from workflow.database import outages
outages.STOPPING_PATIENCE_SECONDS = 0.5
start()
"""


@pytest.fixture(autouse=True)
def _warn_at_once(monkeypatch):
    monkeypatch.setattr(outages, "_QUIET_OUTAGE_SECONDS", 0.2)


def set_read_only(server, url, value):
    """As in a failover: the connections drop, and the new ones cannot write."""
    name = make_url(url).database
    query(server.url, f"ALTER DATABASE {name} SET default_transaction_read_only = {value}")
    query(server.url, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = :name", name=name)


def inside_a_refund(rig):
    latch = rig.latch()
    payments = Payments(pay_before(latch))
    engine = rig.engine(payments.tool())
    return latch, payments, engine, rig.run_until(latch, engine, REFUND)


def test_a_result_outlasts_a_server_that_is_read_only(postgres, postgres_url, caplog):
    with Rig(postgres_url) as rig:
        latch, payments, _, held = inside_a_refund(rig)
        set_read_only(postgres, postgres_url, "on")
        latch.open()
        eventually(lambda: "read-only" in caplog.text)
        set_read_only(postgres, postgres_url, "off")
        assert (codes(held.result(PATIENCE)), payments.refunds) == (["ok"], [("42", 500)])


@pytest.mark.parametrize("setting", ["lock_timeout", "statement_timeout"])
def test_a_result_outlasts_a_lock_and_the_servers_own_timeouts(_schema_url, setting, caplog):
    Rig(_schema_url).output("db", "upgrade")
    with Rig(f"{_schema_url}%20-c{setting}%3D300") as rig:
        latch, payments, _, held = inside_a_refund(rig)
        with connect(_schema_url) as other:
            other.execute(text("LOCK TABLE workflow_operations IN EXCLUSIVE MODE"))
            latch.open()
            eventually(lambda: setting.replace("_", " ") in caplog.text)
        assert (codes(held.result(PATIENCE)), payments.refunds) == (["ok"], [("42", 500)])


def test_a_result_is_held_after_the_run_has_given_up_and_closing_waits_for_it(
    postgres, postgres_url, monkeypatch, caplog
):
    monkeypatch.setattr(outages, "DATABASE_OUTAGE_PATIENCE_SECONDS", 0.3)
    with Rig(postgres_url) as rig:
        latch, _, engine, held = inside_a_refund(rig)
        set_read_only(postgres, postgres_url, "on")
        latch.open()
        assert isinstance(held.exception(PATIENCE), DatabaseError)
        closed = rig.meanwhile(engine.close)
        eventually(lambda: caplog.text.count("Still holding the result") >= 3)
        assert not closed.done()
        set_read_only(postgres, postgres_url, "off")
        closed.result(PATIENCE)
        assert rig.column("SELECT status FROM workflow_audit_operations") == ["succeeded"]
        assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_connections_that_go_silent_are_replaced(_schema_url, monkeypatch):
    monkeypatch.setattr(outages, "SILENCE_SECONDS", 0.5)
    with Proxy(_schema_url) as proxy, Rig(proxy.url) as rig:
        latch, payments, engine, held = inside_a_refund(rig)
        engine.get("held")
        proxy.go_silent()
        latch.open()
        assert (codes(held.result(PATIENCE)), payments.refunds) == (["ok"], [("42", 500)])
        assert engine.get("held").status == "completed"


def test_a_statement_that_is_only_slow_is_given_longer(_schema_url, monkeypatch):
    monkeypatch.setattr(outages, "SILENCE_SECONDS", 0.3)
    store = store_at(_schema_url)
    assert store.read(lambda connection: connection.scalar(text("SELECT 7 FROM pg_sleep(0.8)"))) == 7
    store.close()


@pytest.mark.parametrize("has_result", [True, False])
def test_one_signal_ends_a_worker_whose_database_is_silent(_schema_url, tmp_path, has_result):
    with Proxy(_schema_url) as proxy, Desk(_schema_url, tmp_path) as desk:
        desk.submit("refund slow" if has_result else "refund 1")
        words = ("worker", "--db", f"{proxy.url}&connect_timeout=2", "--lease", "1")
        worker = desk.start_inside_a_refund(*words, program=("-c", IMPATIENT), stdout=subprocess.DEVNULL)
        eventually(lambda: has_result or desk.statuses() == {"refund-1": "completed"})
        proxy.go_silent(new_connections_too=True)
        (tmp_path / "go").touch()
        worker.send_signal(signal.SIGTERM)
        stderr = worker.communicate(timeout=30)[1]
        assert worker.returncode == 3 and "Traceback" not in stderr, stderr
        (operation_id,) = desk.column("SELECT id FROM workflow_operations")
        assert (f"workflow resolve {operation_id} --applied" in stderr) == has_result


def test_of_several_hosts_the_one_that_takes_writes_is_used(own_postgres, postgres_url, closed_port):
    url = make_url(postgres_url)
    with connect(own_postgres.url) as connection:
        connection.connection.driver_connection.rollback()
        connection.connection.driver_connection.autocommit = True
        connection.exec_driver_sql(f"CREATE DATABASE {url.database}")
    set_read_only(own_postgres, postgres_url, "on")
    hosts = f"127.0.0.1:{closed_port},127.0.0.1:{own_postgres.port},{url.host}:{url.port}"
    listed = f"postgresql://{url.username}:{url.password or 'hunter2'}@{hosts}/{url.database}"
    with Rig(listed) as rig:
        refusal = rig.workflow("list", exits=2).stderr
        assert hosts in refusal and "hunter2" not in refusal
        assert codes(rig.run([Payments().tool()], REFUND)) == ["ok"]
    with Operator(postgres_url) as operator:
        assert len(operator.list()) == 1
