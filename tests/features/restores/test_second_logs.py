"""A blank log is not made by accident beside the real one."""

import os
import runpy
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import make_url

from tests.support.backups import refund
from tests.support.log import error_of, invoke
from workflow import DatabaseError, Engine

_APP = """
from workflow import Agent, tool

@tool(key="order")
def refund(order: str) -> None: ...

agent = Agent("shop", tools=[refund])
"""


@pytest.fixture(autouse=True)
def _lasting_folders(tmp_path, monkeypatch):
    """Of this test's folders, only those under "temporary" count as temporary."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))


@pytest.fixture
def run_in(sqlite_rig, payments, tmp_path, monkeypatch, new_host):
    new_host()

    def run(folder, name="clerk", url="sqlite:///workflow.db"):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        with Engine([sqlite_rig.agent(payments.tool(), name=name)], url) as engine:
            return refund(engine, "1") if name == "clerk" else None

    return run


def test_a_rerun_from_another_directory_is_refused(run_in, payments, tmp_path, caplog):
    run_in("shop")
    assert caplog.messages == [f"Created a new log in sqlite:///{tmp_path}/shop/workflow.db."]
    with pytest.raises(DatabaseError, match=r"no log in .*/cron/workflow.db, but this app has used one in .*/shop/"):
        run_in("cron")
    assert (len(payments.refunds), list((tmp_path / "cron").iterdir())) == (1, [])

    run_in("elsewhere", name="another_app")
    invoke("db", "upgrade", "--db", f"sqlite:///{tmp_path}/cron/workflow.db")
    assert run_in("cron").status == "completed"


@pytest.mark.slow
def test_an_app_that_was_deployed_into_a_new_folder_is_refused(tmp_path, monkeypatch, new_host):
    def start(release):
        (tmp_path / release).mkdir()
        monkeypatch.chdir(tmp_path / release)
        Path("deployed.py").write_text(_APP)
        agent = runpy.run_path(str(Path("deployed.py").resolve()))["agent"]
        with Engine([agent], "sqlite:///workflow.db"):
            pass

    new_host()
    start("v1")
    with pytest.raises(DatabaseError, match=r"this app has used one in .*/v1/workflow.db"):
        start("v2")


def test_a_log_that_was_deleted_is_in_nobodys_way(run_in, tmp_path):
    run_in("first")
    (tmp_path / "first" / "workflow.db").unlink()
    assert run_in("second").status == "completed"


def test_temporary_folders_are_neither_refused_nor_in_the_way(run_in, tmp_path):
    assert run_in("temporary/one").status == "completed"
    assert run_in("shop").status == "completed"
    assert run_in("temporary/two").status == "completed"
    with pytest.raises(DatabaseError, match=r"this app has used one in .*/shop/workflow.db"):
        run_in("temporary")  # nobody made this one for the purpose


@pytest.mark.parametrize("url", ["sqlite:///live.db", "sqlite:///{}/live.db"])
def test_a_log_counts_under_any_name_and_by_a_full_url(run_in, payments, tmp_path, url):
    run_in("shop", url=url.format(tmp_path / "shop"))
    for folder in "shop", "cron":
        with pytest.raises(DatabaseError, match=r"this app has used one in .*/shop/live.db"):
            run_in(folder)
    assert len(payments.refunds) == 1


@pytest.mark.slow
def test_a_postgres_log_counts_and_its_password_is_not_kept(run_in, payments, postgres_url):
    url = make_url(postgres_url)
    url = url.set(password=url.password or "not-for-the-record")
    run_in("shop", url=url.render_as_string(False))
    with pytest.raises(DatabaseError, match=f"this app has used one in postgresql://.*{url.database}") as refused:
        run_in("shop")
    (record,) = Path(os.environ["WORKFLOW_STATE_DIR"], "apps").iterdir()
    assert f":{url.password}@" not in record.read_text() + str(refused.value)
    assert len(payments.refunds) == 1


def test_a_full_url_starts_a_second_log(run_in, payments, tmp_path):
    run_in("shop")
    run_in("staging", url=f"sqlite:///{tmp_path}/staging/workflow.db")
    assert len(payments.refunds) == 2


@pytest.mark.slow
def test_a_second_role_with_a_schema_of_its_own_gets_no_second_log(postgres_url):
    first, second = (f"role_{uuid.uuid4().hex[:8]}" for _ in range(2))
    urls = {
        role: make_url(postgres_url).set(username=role, password=role).render_as_string(False)
        for role in (first, second)
    }
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        for role in urls:
            connection.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{role}'; CREATE SCHEMA AUTHORIZATION {role}")
        try:
            invoke("db", "upgrade", "--db", urls[first])
            assert f"The schema {first} of" in error_of(invoke("db", "upgrade", "--db", urls[second], exits=2))
            assert (
                "Created" in invoke("db", "upgrade", "--db", f"{urls[second]}?options=-csearch_path%3D{second}").stdout
            )
        finally:
            connection.execute(f"DROP OWNED BY {first}, {second} CASCADE; DROP ROLE {first}, {second}")
