"""What `workflow demo` does. Only the model is scripted: the engine, the log, the tools and the kill are real."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from unittest.mock import patch

from sqlalchemy import inspect, text

from workflow import Engine, InputError, Operator, Task, WorkflowError
from workflow.database import schema
from workflow.database.connections import URL_VARIABLE, Database
from workflow.examples import documents, orders
from workflow.examples.payments import Order, Payments
from workflow.features.restores.witness import FOLDER_VARIABLE
from workflow.log.codec import StepRow
from workflow.testing import ScriptedServer, Turn, call, say
from workflow.testing.script import Entry

QUESTION = "How do I start the ASGI server behind the proxy?"

# Marks a database as the demo's, and numbers its runs.
_RUNS_TABLE = "workflow_demo_runs"
# Past the refund's timeout, so that the worker is sure to be inside it when it is killed.
_REPLY_DELAY_SECONDS = 60
# Room for a Python process to start on a very busy machine.
_WORKER_PATIENCE_SECONDS = 90.0


@dataclass(frozen=True)
class Demo:
    """One run of the demo: its log, its order, and the stand-ins for the payment service and the model."""

    url: str
    number: int
    order: Order
    payments: Payments
    server: ScriptedServer

    @property
    def request(self) -> str:
        return f"The {self.order.item} in order {self.order.order_id} arrived broken. Refund it."

    @property
    def refund_task_id(self) -> str:
        return f"refund-{self.number}"

    def ask_question(self) -> Task:
        self.server.script = [_read_both, _answer_with("r2"), _answer_with("r3")]
        context = {"allowed_documents": ["asgi-deploy"]}
        with Engine([documents.agent], self.url) as engine:
            return engine.run(documents.agent, QUESTION, id=f"question-{self.number}", context=context)

    def steps(self, task: Task) -> list[StepRow]:
        with Operator(self.url) as operator:
            return [entry.step for entry in operator.timeline(task.id).entries]

    def rejections(self, task: Task) -> list[str]:
        return [step.message for step in self.steps(task) if step.kind == "validation" and step.message]

    def kill_inside_refund(self) -> subprocess.Popen[str]:
        """Run the task in another process, and kill that once the payment service has paid. Returns it, dead."""
        order_id = self.order.order_id
        self.server.script = [
            call("lookup_order", order_id=order_id),
            lambda turn: call("refund", order_id=order_id, cents=turn.outputs[0]["data"]["cents"]),
            [call("send_receipt", order_id=order_id), call("add_note", order_id=order_id, note="Arrived broken.")],
            _report_refund,
        ]
        run = ["run", "--app", orders.__name__, "--id", self.refund_task_id, self.request]
        with subprocess.Popen(
            [sys.executable, "-m", "workflow", *run],
            env={**os.environ, URL_VARIABLE: self.url, "PAYMENTS_REPLY_DELAY": str(_REPLY_DELAY_SECONDS)},
            cwd=self.payments.path.parent,  # where no file of the user's can be imported by mistake
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        ) as worker:
            give_up_at = monotonic() + _WORKER_PATIENCE_SECONDS
            try:
                while worker.poll() is None and not self.payments.refunds() and monotonic() < give_up_at:
                    with suppress(subprocess.TimeoutExpired):
                        worker.communicate(timeout=0.05)
            finally:
                worker.kill()
            output = worker.communicate()[0].strip()
        if not self.payments.refunds():
            raise WorkflowError(f"The demo's worker never reached the refund. Run the demo again. It said: {output}")
        return worker

    def resume(self) -> Task:
        with Engine([orders.agent], self.url) as engine:
            return engine.resume([self.refund_task_id])[0]


@contextmanager
def staged(url: str) -> Iterator[Demo]:
    """Set up one run of the demo.

    Nothing is ever deleted: each run adds two tasks to the log, and has a new order and payment service.
    """
    database = Database(url)
    number = _begin_run(database)
    schema.upgrade(database)
    database.close()
    order = Order(order_id=f"A{122 + number}", item="kettle", cents=4200)
    payments = Payments(Path(tempfile.mkdtemp(prefix="workflow-demo-"), "payments.db"))
    payments.add_order(order)
    with ScriptedServer() as server:
        # The examples run unchanged, so they are pointed at the scripted model as any app would be.
        settings = server.env | {
            "OPENAI_RESPONSES_MODEL": "scripted",
            "PAYMENTS_FILE": str(payments.path),
            "PAYMENTS_REPLY_DELAY": "0",
            "no_proxy": "*",
            # The demo's log must not pass for the one that the example app is used with.
            FOLDER_VARIABLE: str(payments.path.parent),
        }
        with patch.dict(os.environ, settings):
            yield Demo(str(database) if database.is_sqlite else url, number, order, payments, server)


def _begin_run(database: Database) -> int:
    """Refuses a database that others use: the demo's refunds must never be taken for theirs."""
    writer = database.writing_engine()
    try:
        with database.plain_errors():
            has_bytes = bool(database.path and database.path.is_file() and database.path.stat().st_size)
            tables = inspect(database.readers).get_table_names()
            if (tables or has_bytes) and _RUNS_TABLE not in tables:
                raise InputError(
                    f"The demo did not make {database}, so it leaves it alone. "
                    "Name a new file or an empty database: workflow demo --db sqlite:///another-demo.db"
                )
            with database.write_turn(), writer.begin() as connection:
                connection.execute(text(f"CREATE TABLE IF NOT EXISTS {_RUNS_TABLE} (number INTEGER PRIMARY KEY)"))
                add = f"INSERT INTO {_RUNS_TABLE} SELECT count(*) + 1 FROM {_RUNS_TABLE} RETURNING number"
                return int(connection.scalar(text(add)))
    finally:
        database.close()
        writer.dispose()


def _read_both(turn: Turn) -> Entry:
    return [call("lookup_document", document_id=document_id) for document_id in documents.DOCUMENTS]


def _answer_with(revision: str) -> Entry:
    def answer(turn: Turn) -> Entry:
        summary = "Start it with Daphne. The proxy's document is not available."
        sources = [documents.Source(document_id="asgi-deploy", revision=revision)]
        return say(documents.Answer(summary=summary, sources=sources, command=turn.outputs[0]["data"]["command"]))

    return answer


def _report_refund(turn: Turn) -> Entry:
    paid = turn.outputs[1]
    return say({"call_id": paid["call_id"], "status": "ok", "data": paid["data"], "error": None})
