import json
import resource
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from sqlalchemy import inspect, make_url

from tests.support.log import copied, error_of, invoke
from tests.support.sql import connect, query
from workflow.database.schema import REVISION

CREATE_NOTHING = [
    ["list"],
    ["resume"],
    ["resume", "--dry-run"],
    ["accept"],
    ["resolve", "op_1", "--failed"],
    ["approve", "t"],
    ["deny", "t"],
    ["cancel", "t"],
    ["retry", "t"],
    ["db", "status"],
]
SET_UP = [["run", "hi"], ["worker", "--until-idle"]]


def is_sqlite(desk):
    return desk.url.startswith("sqlite")


def test_upgrade_creates_the_log_and_may_be_repeated(desk):
    assert desk.objects("db", "status", exits=2)[0]["revision"] is None
    assert "Created the log" in desk("db", "upgrade").stdout
    assert desk.objects("db", "upgrade")[0]["previous_revision"] == REVISION
    assert desk.objects("db", "status")[0]["current"] is True


def test_commands_that_run_nothing_new_create_nothing(desk):
    for words in CREATE_NOTHING:
        assert "There is no log" in error_of(desk(*words, exits=2))
    assert not list(desk.folder.glob("*.db*"))
    with connect(desk.url) as connection:
        assert inspect(connection).get_table_names() == []


def test_only_upgrade_creates_the_default_file(sqlite_desk, monkeypatch):
    monkeypatch.setenv("WORKFLOW_APP", str(sqlite_desk.app))
    for words in [*SET_UP, *CREATE_NOTHING]:
        assert error_of(invoke(*words, exits=2)).endswith("run: workflow db upgrade")
    assert not list(sqlite_desk.folder.glob("*.db*"))
    invoke("db", "upgrade")
    assert invoke("run", "hi").stdout == "hi\n"
    assert Path("workflow.db").exists()


def test_a_url_in_the_environment_counts_as_given(desk, monkeypatch):
    monkeypatch.setenv("WORKFLOW_DATABASE_URL", desk.url.replace("postgresql://", "postgres://"))
    invoke("run", "hi", "--id", "t", "--app", desk.app)
    assert desk.statuses() == {"t": "completed"}


def test_another_releases_schema_names_the_command_to_run(desk):
    desk("db", "upgrade")
    query(desk.url, "UPDATE workflow_alembic_version SET version_num = '0000'")
    for words in [*SET_UP, *CREATE_NOTHING]:
        advice = copied(error_of(desk(*words, exits=2)), "Run:")
        assert advice[:3] == ["db", "upgrade", "--db"]
        assert make_url(advice[3]) == make_url(desk.url)._replace(password=None)
    query(desk.url, "UPDATE workflow_alembic_version SET version_num = '9999'")
    for words in [*SET_UP, *CREATE_NOTHING, ["db", "upgrade"]]:
        assert "Upgrade the package" in error_of(desk(*words, exits=2))
    assert "9999" in desk("check", exits=2).stderr


def test_an_unreachable_database_gets_one_line_with_no_password(sqlite_desk, closed_port):
    url = f"postgresql://app:hunter2@127.0.0.1:{closed_port}/log"
    for words in [*SET_UP, *CREATE_NOTHING, ["db", "upgrade"]]:
        error = error_of(sqlite_desk(*words, "--db", url, exits=2))
        assert f"127.0.0.1:{closed_port}" in error and "hunter2" not in error


@pytest.mark.parametrize(
    "url", ["", "hunter2", "mysql://app:hunter2@127.0.0.1/log", "sqlite://", "sqlite:///absent/log.db", "sqlite:///."]
)
def test_a_url_that_cannot_hold_a_log_gets_one_line(sqlite_desk, url):
    for words in (["run", "hi"], ["list"], ["db", "upgrade"]):
        assert "hunter2" not in error_of(sqlite_desk(*words, "--db", url, exits=2))


def test_a_corrupt_file_is_reported_and_left_as_it_is(sqlite_desk):
    path = Path("workflow.db")
    sqlite_desk("run", "refund 1")
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    whole = path.read_bytes()
    for content in (b"a letter, not a database" * 100, whole[:8192]):
        path.write_bytes(content)
        for words in [*SET_UP, *CREATE_NOTHING, ["db", "upgrade"]]:
            assert "Cannot use the database" in error_of(sqlite_desk(*words, exits=2))
        assert path.read_bytes() == content


@contextmanager
def read_only(desk):
    """File modes mean nothing to root, but SQLite will not write a file whose format is from the future."""
    if not is_sqlite(desk):
        url, desk.url = desk.url, f"{desk.url}%20-cdefault_transaction_read_only%3Don"
        yield
        desk.url = url
        return

    def set_write_version(version):
        with open("workflow.db", "r+b") as file:
            file.seek(18)
            file.write(bytes([version]))

    query(desk.url, "PRAGMA wal_checkpoint(TRUNCATE)")
    set_write_version(3)
    yield
    set_write_version(2)


def test_a_read_only_database_can_be_listed_and_runs_nothing(desk):
    desk.submit("refund 1")
    with read_only(desk):
        assert len(desk.objects("list")) == len(desk.objects("resume", "--dry-run")) == 1
        for words in [["run", "refund 2"], ["worker"], ["resume"], ["cancel", "refund-1"]]:
            assert "readonly" in error_of(desk(*words, exits=2)).replace("-", "")
    assert not desk.server.requests
    desk("resume")
    assert desk.effects == ["1"]


@pytest.mark.slow
def test_a_disk_that_fills_inside_a_refund_is_waited_for_and_the_result_is_kept(desk):
    desk("db", "upgrade")
    if not is_sqlite(desk):
        query(
            desk.url,
            "CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS "
            "$$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$;"
            "CREATE TRIGGER no_space BEFORE UPDATE ON workflow_operations FOR EACH ROW EXECUTE FUNCTION no_space()",
        )
    process = desk.start("run", "refund fills-the-disk" if is_sqlite(desk) else "refund 1")
    assert any("Waiting for the database" in line for line in process.stderr)
    if is_sqlite(desk):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    else:
        query(desk.url, "DROP TRIGGER no_space ON workflow_operations")
    assert (process.communicate()[0], process.returncode, len(desk.effects)) == ("done\n", 0, 1)


@pytest.mark.slow
def test_runs_that_start_together_on_an_empty_database_all_succeed_with_one_effect(desk):
    processes = [desk.start("run", "refund 1", "--id", f"t{number % 2}", "--json") for number in range(4)]
    for process in processes:
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        assert json.loads(stdout)["answer"] == "done"
    assert desk.effects == ["1"]


@pytest.mark.slow
def test_upgrades_that_start_together_all_succeed_and_one_creates_the_log(desk):
    processes = [desk.start("db", "upgrade") for _ in range(2)]
    outputs = sorted(process.communicate()[0].startswith("Created") for process in processes)
    assert ([process.returncode for process in processes], outputs) == ([0, 0], [False, True])
