import subprocess
import sys

import pytest
import pytest_alembic
from alembic import command
from alembic.script import ScriptDirectory
from pytest_alembic import tests as checks
from sqlalchemy import inspect

from tests.support.history import shop_at
from tests.support.log import Log
from tests.support.sql import column, connect, query
from workflow.database import schema

STARTER = """
import sys
import alembic.command
from workflow.database import schema
from workflow.database.connections import Database

print("ready", flush=True)
sys.stdin.readline()
print(schema.upgrade(Database(sys.argv[1])))
"""


def downgrade(url, revision):
    with connect(url) as connection:
        command.downgrade(schema.alembic_config(connection), revision)


@pytest.mark.parametrize(
    "check",
    [
        checks.test_single_head_revision,
        checks.test_upgrade,
        checks.test_model_definitions_match_ddl,
        checks.test_up_down_consistency,
    ],
)
def test_the_migrations_pass_pytest_alembic(database, check):
    with connect(database) as connection:
        config = pytest_alembic.Config(alembic_config=schema.alembic_config(connection))
        with pytest_alembic.runner(config, connection) as runner:
            check(runner)


def test_the_stated_revision_is_the_newest():
    assert ScriptDirectory.from_config(schema.alembic_config(None)).get_heads() == [schema.REVISION]


def test_the_users_own_tables_are_left_alone(database):
    query(database, "CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
    Log(database).output("db", "upgrade")
    downgrade(database, "base")
    with connect(database) as connection:
        assert sorted(inspect(connection).get_table_names()) == ["alembic_version", "workflow_alembic_version"]
    assert column(database, "SELECT version_num FROM alembic_version") == ["theirs"]


def test_an_old_database_is_refused_until_upgraded_and_keeps_its_log(database):
    with shop_at(database) as shop:
        shop.run("refund")
    downgrade(database, "0003")
    with pytest.raises(RuntimeError, match="would repeat them"):
        downgrade(database, "0001")
    query(database, "DELETE FROM workflow_salts")
    downgrade(database, "0001")
    log = Log(database)
    refused = log.workflow("verify")
    assert (refused.exit_code, "at revision 0001" in refused.stderr) == (2, True)
    assert "workflow db upgrade" in refused.stderr
    assert "from revision 0001" in log.output("db", "upgrade")
    assert log.query("SELECT key, status FROM workflow_audit_operations") == [("42", "succeeded")]


def test_a_newer_database_is_refused_and_left_as_it_is(database):
    log = Log(database)
    log.output("db", "upgrade")
    query(database, "UPDATE workflow_alembic_version SET version_num = '0999'")
    for arguments in ("db", "upgrade"), ("db", "status"), ("list",):
        refused = log.workflow(*arguments)
        assert (refused.exit_code, "newer than this release" in refused.stderr) == (2, True)
    assert column(database, "SELECT version_num FROM workflow_alembic_version") == ["0999"]


def test_a_migration_that_fails_leaves_nothing_behind(database):
    query(database, "CREATE TABLE workflow_audit_calls (mine INTEGER)")
    assert Log(database).workflow("db", "upgrade").exit_code == 2
    with connect(database) as connection:
        assert inspect(connection).get_table_names() == ["workflow_audit_calls"]


@pytest.mark.slow
def test_of_processes_that_start_together_one_creates_the_log(database):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    starters = [subprocess.Popen([sys.executable, "-c", STARTER, database], **pipes) for _ in range(4)]
    assert [each.stdout.readline() for each in starters] == ["ready\n"] * 4
    for each in starters:
        print(file=each.stdin, flush=True)
    assert sorted(each.communicate()[0].strip() for each in starters) == [*[schema.REVISION] * 3, "None"]
