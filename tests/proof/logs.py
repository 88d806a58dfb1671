"""Plain SQL on a log, and what must hold of any task's steps whatever happened to it."""

import json
from collections import Counter

from sqlalchemy import create_engine, text

from tests.proof.world import POSTINGS
from tests.support.log import Log
from workflow import Engine


class ReusedLog(Log):
    """One database, emptied between runs, since that is much cheaper than setting up another."""

    def __init__(self, url):
        super().__init__(url)
        with Engine([], url):
            pass
        self._sql = create_engine(url.replace("postgresql://", "postgresql+psycopg://", 1), max_overflow=-1)
        self.query(POSTINGS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sql.dispose()

    def query(self, statement, **parameters):
        """On a pooled connection, since a simulation asks thousands of times."""
        with self._sql.begin() as connection:
            result = connection.execute(text(statement), parameters)
            return result.all() if result.returns_rows else None

    def steps(self, task_id):
        return self.query("SELECT * FROM workflow_steps WHERE task_id = :id ORDER BY seq", id=task_id)

    def emptied(self):
        tables = [f"workflow_{name}" for name in ("steps", "tasks", "operations", "events", "workers")] + ["postings"]
        tables += ["workflow_jobs", "workflow_job_requests"]
        with self._sql.begin() as connection:
            run = connection.exec_driver_sql
            # The steps are append-only, so their triggers are set aside for this transaction.
            if connection.dialect.name == "sqlite":
                run("BEGIN")
                triggers = run("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'").all()
                before, after = [f"DROP TRIGGER {name}" for name, _ in triggers], [sql for _, sql in triggers]
            else:
                before = [f"ALTER TABLE {table} DISABLE TRIGGER USER" for table in tables]
                after = [statement.replace("DISABLE", "ENABLE") for statement in before]
            for statement in [*before, *(f"DELETE FROM {table}" for table in tables), *after]:
                run(statement)
            # In its old epoch, it would rightly be taken for a log that has been rewound.
            run("UPDATE workflow_identity SET epoch = epoch + 1")
        return self.url


def check_steps(steps, detached=()):
    assert [step.seq for step in steps] == list(range(1, len(steps) + 1))
    answered_turns, open_calls, outputs = set(), set(), Counter()
    for step in steps:
        for payload in filter(None, (step.content, step.facts)):
            json.loads(payload)
        match step.kind:
            case "request":
                assert step.turn not in answered_turns, "a stored response was requested again"
                assert not open_calls, "a request went out before every call had its output"
            case "response":
                answered_turns.add(step.turn)
            case "function_call" if step.name not in detached:
                open_calls.add(step.call_id)
            case "tool_started":
                assert not outputs[step.call_id], "a stored result was computed again"
            case "function_call_output":
                open_calls.discard(step.call_id)
                outputs[step.call_id] += 1
                assert outputs[step.call_id] == 1, "a call had two outputs"
    if steps[-1].kind == "completed":
        assert outputs.keys() == {step.call_id for step in steps if step.kind == "function_call"}


def of_kind(steps, kind):
    return [step for step in steps if step.kind == kind]
