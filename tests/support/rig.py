"""One agent, its engine and a scripted server, with tools whose effects are counted outside the engine."""

import os
import shutil
import ssl
from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

import pytest
from openai import DefaultAsyncHttpxClient

from tests.support.sql import column, query
from workflow import Agent, Engine, ToolError, tool
from workflow.testing import ScriptedServer, SettableClock

# Loading the certificates anew for each client would cost more than most tests.
_tls = cache(ssl.create_default_context)


class Rig:
    def __init__(self, url, stack):
        self.url, self._stack = url, stack
        self.server = stack.enter_context(ScriptedServer())
        stack.enter_context(patch.dict(os.environ, self.server.env))  # so that agents use the default client
        self.clock = SettableClock(skip_waits=True)
        self.refunds, self.lookups = [], []

        @tool(effect="read")
        def lookup(order: str) -> dict:
            """Find an order."""
            self.lookups.append(order)
            if order == "missing":
                raise ToolError("ORDER_NOT_FOUND", "No such order")
            return {"order": order, "status": "ready"}

        # Nothing deduplicates it, so a second execution shows.
        @tool(scope="call")
        def refund(order: str) -> dict:
            """Refund an order."""
            self.refunds.append(order)
            return {"refunded": order}

        self.tools = [lookup, refund]

    def client(self, **options):
        return self.server.client(http_client=DefaultAsyncHttpxClient(verify=_tls()), **options)

    def define(self, script, **options):
        self.server.script = script
        self.agent = Agent("support", **{"tools": self.tools, **options})
        return self.agent

    def start(self, script, **options):
        self.define(script, **options)
        return self.restart()

    def restart(self):
        self.engine = self._stack.enter_context(Engine([self.agent], self.url, clock=self.clock))
        return self.engine

    def run(self, script, *faults, **options):
        self.start(script, **options)
        self.server.inject(*faults)
        return self.again(id="t")

    def again(self, input="Help", **options):
        return self.engine.run(self.agent, input, **options)

    def retry(self, id="t"):
        self.engine.retry(id, by="operator")
        return self.engine.wait(id)

    def attempts(self, field="status", id="t"):
        return self.column(
            f"SELECT {field} FROM workflow_audit_responses WHERE task_id = :id ORDER BY turn, attempt", id=id
        )

    def column(self, statement, **parameters):
        return column(self.url, statement, **parameters)

    def sent(self, kind, request=-1):
        return [item for item in self.server.requests[request]["input"] if item.get("type") == kind]

    def everything_stored(self):
        tables = ("tasks", "steps", "operations", "events", "workers", "definitions", "keyed_tools")
        rows = [row for table in tables for row in query(self.url, f"SELECT * FROM workflow_{table}")]
        return "\n".join(str(value) for row in rows for value in row if value is not None)


@pytest.fixture(scope="session")
def empty_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty") / "workflow.db"
    with Engine([], f"sqlite:///{path}"):
        pass
    query(f"sqlite:///{path}", "SELECT 1 FROM workflow_tasks")  # the last connection to close folds the WAL in
    return path


@pytest.fixture
def rig(empty_log, tmp_path):
    with ExitStack() as stack:
        yield Rig(f"sqlite:///{shutil.copy(empty_log, tmp_path)}", stack)


@pytest.fixture
def stored(database):
    """A rig on each database."""
    with ExitStack() as stack:
        yield Rig(database, stack)
