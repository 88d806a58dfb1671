"""A migration lets nobody new at the log, and keeps it usable for whoever had been given it."""

import sqlite3
import stat
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import make_url
from sqlalchemy.exc import DBAPIError

from tests.formats import restoring
from tests.formats.test_version_1 import DONE_BEFORE, server  # noqa: F401
from tests.formats.v1 import app
from tests.support.log import Log
from tests.support.sql import column, query
from workflow import Engine

pytestmark = pytest.mark.slow

GRANTED = """
    SELECT relname FROM pg_class c, aclexplode(relacl) a
    WHERE relname LIKE 'workflow%' AND a.grantee = CAST(:role AS regrole)"""


@pytest.fixture
def role(postgres_url, tmp_path, monkeypatch):
    """Makes a role, and gives the log as that role meets it."""
    monkeypatch.chdir(tmp_path)
    made = []

    def make(name):
        query(postgres_url, f"CREATE ROLE {name} LOGIN PASSWORD 'test'")
        made.append(name)
        return Log(make_url(postgres_url).set(username=name, password="test").render_as_string(False))

    yield make
    for name in made:
        query(postgres_url, f"DROP OWNED BY {name}; DROP ROLE {name}")


def grant_by_default(url, role):
    """As a Supabase project does."""
    for kind in "TABLES", "SEQUENCES", "FUNCTIONS":
        query(url, f"ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON {kind} TO {role}")


@pytest.mark.parametrize("everyone", [False, True])
def test_default_privileges_give_nobody_a_new_log(postgres_url, role, everyone):
    stranger = role(name := f"web_{uuid.uuid4().hex[:8]}")
    grant_by_default(postgres_url, "PUBLIC" if everyone else name)
    query(postgres_url, "CREATE TABLE workflow_of_the_app (id integer)")
    Log(postgres_url).output("db", "upgrade")
    for statement in (
        "SELECT * FROM workflow_audit_steps",
        "SELECT * FROM workflow_steps",
        "DELETE FROM workflow_operations",
    ):
        with pytest.raises(DBAPIError, match="permission denied"):
            stranger.query(statement)
    assert stranger.query("SELECT * FROM workflow_of_the_app") == []
    assert set(column(postgres_url, GRANTED, role=name)) <= {"workflow_of_the_app"}


@pytest.mark.usefixtures("server")
def test_an_upgrade_keeps_the_workers_and_the_auditors_access_and_ends_that_of_the_web(postgres_url, role):
    worker, auditor = (
        role(workers := f"worker_{uuid.uuid4().hex[:8]}"),
        role(auditors := f"auditor_{uuid.uuid4().hex[:8]}"),
    )
    role("anon")
    grant_by_default(postgres_url, "anon")
    restoring.restore(app, postgres_url)
    assert "workflow_steps" in column(postgres_url, GRANTED, role="anon")
    query(postgres_url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {workers}")
    query(postgres_url, f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {workers}")
    query(postgres_url, f"GRANT SELECT ON workflow_audit_calls, workflow_workers TO {auditors}")

    Log(postgres_url).output("db", "upgrade")
    with Engine([app.agent], worker.url) as engine:
        engine.resume()
        assert "pruned" in [each.outcome for each in engine.prune(older_than=0)]
        assert engine.verify() == []
    assert restoring.effects(app) == sorted([*DONE_BEFORE, "refund:B2", "refund:Q1"])
    assert column(postgres_url, GRANTED, role="anon") == []
    assert auditor.query("SELECT final_arguments FROM workflow_audit_calls")
    assert sorted(column(postgres_url, GRANTED, role=auditors)) == [
        "workflow_audit_calls",
        "workflow_audit_effects_failed",
        "workflow_workers",
    ]


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o664, 0o660), (0o600, 0o600)])
def test_an_upgraded_file_can_be_read_only_by_those_who_may_write_it(sqlite_url, tmp_path, monkeypatch, before, after):
    monkeypatch.chdir(tmp_path)
    restoring.restore(app, sqlite_url)
    (path := Path(sqlite_url.removeprefix("sqlite:///"))).chmod(before)
    with closing(sqlite3.connect(path)) as reader:  # so that the WAL outlasts the command
        reader.execute("SELECT 1 FROM workflow_tasks").fetchall()
        Log(sqlite_url).output("db", "upgrade")
        assert [stat.S_IMODE(Path(f"{path}{suffix}").stat().st_mode) for suffix in ("", "-wal", "-shm")] == [after] * 3
    path.chmod(0o640)  # given on purpose, for a backup
    Log(sqlite_url).output("db", "upgrade")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
