"""What a worker asks over and over must cost the same however long the log and the queue are."""

import re

import pytest
from sqlalchemy import event

from tests.support.sql import query
from workflow import Engine
from workflow.features.batch_api.poller import BatchJobPoller
from workflow.store import claims, lanes
from workflow.store.commit import Append, append_all
from workflow.wiring import FEATURES

FILL = """
    WITH RECURSIVE numbers(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {first} + 4999)
    INSERT INTO workflow_tasks (id, agent, fingerprint, status, token, last_seq, tool_errors, created_at, due_at,
        tenant)
    SELECT 't' || n, 'support', '', '{status}', 0, 1, 0, n, {due_at}, 'c' || (n % 3) FROM numbers
"""


def explaining(work):
    """Gives the plans of the statements that `work` sends, on the connection that it really gets."""

    def explain(connection):
        sent = []

        def note(*call):
            sent.append(call[2:4])

        event.listen(connection, "before_cursor_execute", note)
        work(connection)
        event.remove(connection, "before_cursor_execute", note)
        verb = "EXPLAIN QUERY PLAN" if connection.dialect.name == "sqlite" else "EXPLAIN"
        return "\n".join(row[-1] for sql, values in sent for row in connection.exec_driver_sql(f"{verb} {sql}", values))

    return explain


@pytest.mark.parametrize("analyzed", [True, False], ids=["fresh statistics", "just after a large submission"])
def test_claims_commits_and_polls_neither_scan_nor_sort_the_tasks(database, analyzed):
    named = [claims.Claim(f"t{n}", "me", 1e9) for n in range(7000, 7016)]
    lane = lanes.Lane("support", "", 0, 0, 0)
    with Engine([], database) as engine:
        query(database, FILL.format(first=0, status="completed", due_at="NULL"))
        query(database, "ANALYZE workflow_tasks")
        query(database, FILL.format(first=5000, status="queued", due_at="n"))
        if analyzed:
            query(database, "ANALYZE workflow_tasks")
        store = engine.open()
        due = store.write(explaining(lambda on: lanes.claim_from(on, lane, 16, "me", 1e9, ""))).result()
        by_id = store.write(explaining(lambda on: FEATURES.queue_limits.claim_named(on, named))).result()
        commit = store.write(explaining(lambda on: append_all(on, [Append("t7000", 1, 1, [])]))).result()
        outlook = store.read(
            explaining(lambda on: lanes.outlook(on, ["support"], FEATURES.queue_limits, BatchJobPoller.has_work))
        )
    assert "workflow_tasks_due" in due
    assert due.count("workflow_tasks_due_by_tenant") == due.count("workflow_tasks_due") - 1 > 3, due
    assert "workflow_tasks_due" not in by_id
    for plan in (due, by_id, commit, outlook):
        assert not re.search(r"Seq Scan on workflow_tasks|SCAN workflow_tasks$|Sort|TEMP B-TREE", plan, re.M), plan
