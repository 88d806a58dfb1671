import json
import re
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from sqlalchemy import inspect, make_url, text
from sqlalchemy.exc import DBAPIError

from tests.support.history import manual_sql, only_on, template
from tests.support.log import Log
from tests.support.sql import connect, query
from tests.support.waiting import eventually
from workflow import Agent, Engine, tool
from workflow.audit.reports import EXPORTS, REPORTS
from workflow.testing import ScriptedServer, call, say


def columns_of_views(url):
    with connect(url) as connection:
        names = inspect(connection).get_view_names()
        return {name: list(connection.execute(text(f"SELECT * FROM {name} LIMIT 0")).keys()) for name in names}


def test_the_reference_lists_exactly_the_real_views_and_columns(history):
    page = (Path(__file__).parents[2] / "docs/reference/views.md").read_text()
    documented = {}
    for name, section in re.findall(r"^## (workflow_audit_\w+)\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        cells = re.findall(r"^\| (`.*?) \|", section, re.M)
        documented[name] = re.findall(r"`(\w+)`", " ".join(cells))
    assert documented == columns_of_views(history.url)
    assert set(documented) == {f"workflow_audit_{view}" for view in EXPORTS}


@pytest.mark.parametrize("view", EXPORTS)
def test_a_view_has_the_same_rows_on_both_databases(request, view):
    def steady(name, value):
        """Ids, workers and times differ between the two runs, so only their types are compared."""
        if name in ("seconds", "actor", "origin", "worker", "payload", "seq", "input_tokens") or name[-3:] in (
            "at",
            "_at",
        ):
            return type(value).__name__
        return re.sub(r"(call_t|fc_t|resp_|req_|op_|done_at\W+)[\w:-]+", r"\1", repr(value))

    def rows(kind):
        exported = template(request, kind).objects("export", view)
        return sorted([(name, steady(name, value)) for name, value in row.items()] for row in exported)

    assert rows("sqlite") == rows("postgres") != []


def test_a_call_shows_what_was_asked_and_what_came_back(history):
    rows = history.query("""
        SELECT task_id, ok, replayed, error_code, arguments FROM workflow_audit_calls
        WHERE tool = 'refund' AND task_id IN ('refund', 'replay', 'conflict', 'unknown') ORDER BY task_id""")
    assert [(*row[:4], json.loads(row[4])["cents"]) for row in rows] == [
        ("conflict", False, False, "OPERATION_CONFLICT", 900),
        ("refund", True, False, None, 500),
        ("replay", True, True, None, 500),
        ("unknown", None, False, None, 500),
    ]


def test_each_attempt_and_each_request_has_one_row(history):
    assert history.query("""
        SELECT task_id, tool, attempt, outcome FROM workflow_audit_attempts
        WHERE task_id IN ('effects', 'late', 'not-applied') ORDER BY 1, 2, 3""") == [
        ("effects", "charge", 1, "exception"),
        ("effects", "charge", 2, "ok"),
        ("effects", "note", 1, "ok"),
        ("effects", "survey", 1, "ok"),
        ("late", "slow", 1, None),
        ("not-applied", "refund", 1, "exception"),
        ("not-applied", "refund", 2, "ok"),
    ]
    flaky = "SELECT turn, attempt, status FROM workflow_audit_responses WHERE task_id = 'flaky' ORDER BY attempt"
    assert history.query(flaky) == [(1, 1, "transient"), (1, 2, "completed")]
    assert history.value("SELECT count(*) FROM workflow_audit_responses") == len(history.requests)


def test_an_operation_shows_its_result_whoever_settled_it(history):
    rows = history.query("SELECT key, settled_by, result FROM workflow_audit_operations WHERE result IS NOT NULL")
    results = {key: (by, json.loads(result)) for key, by, result in rows}
    assert results["9"] == ("tool", {"charged": "9"})
    assert results["7"] == ("reconciler", {"parcel": "p7"})
    assert results["late"] == ("late", {"finished": "eventually"})
    assert results["raises-b"] == ("operator:ops", {"receipt": "found-by-hand", "token": "***"})


def test_every_payload_is_json_and_holds_no_traceback(history):
    payloads = [payload for (payload,) in history.query("SELECT payload FROM workflow_audit_steps")]
    assert {json.loads(payload)["version"] for payload in payloads} == {1}
    assert not any("Reset while paying" in payload for payload in payloads)


def test_times_are_utc_in_any_session_zone(history):
    with connect(history.url) as connection:
        if connection.dialect.name == "postgresql":
            connection.execute(text("SET TIME ZONE 'Asia/Kathmandu'"))
        shown = connection.scalar(text("SELECT created_at FROM workflow_audit_tasks WHERE task_id = 'refund'"))
    created = datetime.fromtimestamp(history.value("SELECT created_at FROM workflow_tasks WHERE id = 'refund'"), UTC)
    assert abs(datetime.fromisoformat(str(shown)).replace(tzinfo=UTC) - created).total_seconds() < 0.002


def test_the_database_refuses_to_change_the_log(own_history):
    own_history.output("erase", "declined")
    statements = [
        "UPDATE workflow_steps SET status = 'error' WHERE task_id = 'refund'",
        "UPDATE workflow_steps SET content = NULL, masked = NULL, message = NULL, trace = NULL",
        "UPDATE workflow_steps SET content = '1' WHERE task_id = 'declined'",
        "UPDATE workflow_steps SET actor = 'other' WHERE task_id = 'declined'",
        "DELETE FROM workflow_steps WHERE task_id = 'declined'",
        "UPDATE workflow_events SET actor = 'other'",
        "DELETE FROM workflow_events",
    ]
    for table in "workflow_steps", "workflow_events":
        sqlite = own_history.url.startswith("sqlite")
        statements.append(f"INSERT OR REPLACE INTO {table} SELECT * FROM {table}" if sqlite else f"TRUNCATE {table}")
    for statement in statements:
        with pytest.raises(DBAPIError, match="append-only"):
            query(own_history.url, statement)


@pytest.mark.slow
@only_on("postgres", "own_history")
def test_the_manuals_role_reads_the_views_and_nothing_else(own_history):
    role = f"auditor_{uuid.uuid4().hex[:8]}"
    (grants,) = manual_sql("A read-only role")
    query(own_history.url, re.sub(r"\bauditor\b", role, grants))
    auditor = Log(make_url(own_history.url).set(username=role, password="change-me").render_as_string(False))
    try:
        for command in [("export", view) for view in EXPORTS] + [("audit", name) for name in REPORTS]:
            assert auditor.objects(*command) == own_history.objects(*command)
        for option in ("--agent", "--tenant", "--batch", "--tool"):
            assert auditor.objects("export", option, "absent") == []
        for statement in (
            "SELECT content FROM workflow_steps",
            "SELECT result FROM workflow_operations",
            "UPDATE workflow_audit_tasks SET status = 'failed'",
        ):
            with pytest.raises(DBAPIError, match="permission denied"):
                query(auditor.url, statement)
        for command in ("show", "refund"), ("verify",), ("erase", "refund"):
            refused = auditor.workflow(*command)
            assert refused.exit_code == 2
            assert "permission denied" in refused.stderr
    finally:
        query(own_history.url, f"DROP OWNED BY {role}; DROP ROLE {role}")


@only_on("sqlite")
def test_sqlite_finds_any_id_without_a_scan(history):
    look_ups = {
        "task_id": "tasks steps responses calls attempts validations decisions",
        "operation_id": "operations calls attempts decisions",
        "call_id": "calls attempts",
        "response_id": "responses calls",
        "request_id": "responses",
    }
    for key, views in look_ups.items():
        for view in views.split():
            plan = history.query(f"EXPLAIN QUERY PLAN SELECT * FROM workflow_audit_{view} WHERE {key} = 'x'")
            assert not [row for row in plan if re.match("SCAN (?!workflow_audit|CONSTANT|line)", row[-1])], (view, key)


def test_the_manuals_ten_questions_get_true_answers(history):
    answers = [history.query(sql) for sql in manual_sql("Ten questions")]
    asked, ran, twice, allowed, unknown, truth, by_hand, tokens, request, failed = answers
    assert sorted((row[0], json.loads(row[2])["order"]) for row in asked) == [("lookup", "42"), ("refund", "42")]
    assert [row[:3] for row in ran] == [("acme", "succeeded", 1), ("globex", "succeeded", 1)]
    assert [row[1:] for row in twice] == [("charge", "idempotent", 2), ("refund", "write", 2)]
    assert [row[:4] for row in allowed] == [
        ("approval", "close", "approve", "manager"),
        ("denied", "close", "deny", "manager"),
    ]
    assert [row[0] for row in unknown] == ["unknown", "hosted-lost", "cancelled"]
    assert [row[:2] for row in truth] == [("reworded", "corrected"), ("lied", "report_mismatch")]
    assert [row[:3] for row in by_hand] == [("raises-b", "applied", "ops"), ("raises-once", "not_applied", "ops")]
    assert (tokens[1][0], tokens[1][1]) == ("globex", 1)
    assert [row[0] for row in request] == ["hosted-lost", "flaky"]
    assert [row[0] for row in failed] == ["conflict", "declined", "denied", "lied", "odd", "reworded"]


@pytest.mark.slow
def test_sqlites_work_grows_linearly_with_a_tasks_length(sqlite_url):
    @tool(effect="read")
    def look() -> str:
        """Look."""
        return "seen"

    def instructions(view, task_id):
        ticks = []
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as connection:
            connection.execute("SELECT 1 FROM workflow_tasks")
            connection.set_progress_handler(lambda: ticks.append(1), 10)
            connection.execute(f"SELECT * FROM workflow_audit_{view} WHERE task_id = ?", [task_id]).fetchall()
        return len(ticks)

    with ScriptedServer(lambda turn: call("look") if turn.number < int(turn.input) else say("Done")) as server:
        agent = Agent("a", tools=[look], client=server.client(), max_turns=50)
        with Engine([agent], sqlite_url) as engine:
            for calls in "10", "40":
                engine.run(agent, calls, id=calls)
    for view in "calls", "attempts", "responses":
        assert instructions(view, "40") < 5 * instructions(view, "10"), view


@pytest.mark.slow
def test_a_background_request_is_one_row_before_and_after_it_ends(database):
    def rows():
        return [tuple(row) for row in query(database, "SELECT status, response_id FROM workflow_audit_responses")]

    with ScriptedServer([say("Done")]) as server, ThreadPoolExecutor() as pool:
        agent, hold = Agent("a", client=server.client(), delivery="background"), server.hold()
        with Engine([agent], database) as engine:
            running = pool.submit(engine.run, agent, "Hi")
            try:
                hold.wait()
                eventually(lambda: rows() == [("pending", hold.response_ids[0])])
            finally:
                hold.release()
            running.result()
    assert rows() == [("completed", hold.response_ids[0])]
