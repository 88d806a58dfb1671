"""What keeps the reads of a large log quick, checked with no clock."""

import pytest
from sqlalchemy import text

from tests.support.log import Log
from workflow.common.errors import DatabaseError
from workflow.database.connections import Database
from workflow.database.snapshots import without_jit


def test_sqlite_reads_only_the_failed_outputs_for_the_work_left_undone(sqlite_log_url):
    plan = Log(sqlite_log_url).query("EXPLAIN QUERY PLAN SELECT count(*) FROM workflow_audit_effects_failed")
    assert "workflow_steps_failed" in plan[0][-1]


@pytest.mark.slow
def test_jit_is_off_for_one_read_and_no_transaction_outlasts_it(postgres_url):
    def run(statement):
        def read(connection):
            with without_jit(connection):
                return connection.scalar(text(statement))

        return database.read(read)

    database = Database(postgres_url)
    try:
        assert run("SHOW jit") == "off"
        with pytest.raises(DatabaseError):
            run("SELECT 1 / 0")
        assert database.read(lambda connection: connection.scalar(text("SHOW jit"))) == "on"
    finally:
        database.close()
