"""The agent and the procedure under fire, the model, and the ledger outside the log that says what really happened."""

import json
import logging
import os
import random
import time
from pathlib import Path

from sqlalchemy import text
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from workflow import Agent, Applied, Caller, DatabaseError, Engine, LogRewound, NotApplied, ToolContext, procedure, tool
from workflow.testing import Turn, call, say

LEASE_SECONDS, TIMEOUT_SECONDS, SETTLE_SECONDS = 2.0, 10.0, 5.0
CONCURRENCY = 8
REWOUND = 3  # a worker's exit code
TOOLS = ("read", "transactional", "idempotent", "reconciled_write", "blind_write")
POSTINGS = "CREATE TABLE postings (order_id TEXT NOT NULL)"


class Ledger:
    """A file for each order, and a line for each request. One append needs no lock that a frozen worker could hold."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def send(self, order: str, key: str | None = None) -> str:
        """The request lands after a while even if its sender has died. Requests with one `key` are one effect."""
        transit = random.uniform(1, 3) if random.random() < 0.02 else random.uniform(0, 0.1)
        with (self.folder / order).open("ab", buffering=0) as file:
            file.write(f"{key or os.urandom(8).hex()} {time.time() + transit}\n".encode())
        time.sleep(transit + random.uniform(0, 0.1))
        return order

    def effects(self, order: str, by: float = float("inf")) -> int:
        path = self.folder / order
        lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return len({key for key, lands_at in lines if float(lands_at) <= by})


def build_agents(ledger: Ledger) -> list[Agent]:
    limits = {"timeout": TIMEOUT_SECONDS, "settle": SETTLE_SECONDS}

    @tool(effect="read", **limits)
    def read(order: str) -> str:
        """Look an order up."""
        time.sleep(random.uniform(0, 0.1))
        return order

    @tool(effect="transactional", key="order", **limits)
    def transactional(ctx: ToolContext, order: str) -> str:
        """Post an order to the books. Nothing in the table stops a second row."""
        ctx.connection.execute(text("INSERT INTO postings VALUES (:order)"), {"order": order})
        time.sleep(random.uniform(0, 0.05))
        return order

    @tool(effect="idempotent", key="order", idempotency_window=86400, **limits)
    def idempotent(ctx: ToolContext, order: str) -> str:
        """Charge for an order."""
        return ledger.send(order, ctx.idempotency_key)

    @tool(key="order", **limits)
    def reconciled_write(order: str) -> str:
        """Refund an order."""
        return ledger.send(order)

    @idempotent.reconciler
    @reconciled_write.reconciler
    def find_refund(ctx: ToolContext, order: str) -> Applied | NotApplied:
        return Applied(order) if ledger.effects(order, by=time.time()) else NotApplied()

    @tool(key="order", **limits)
    def blind_write(order: str) -> str:
        """Send a letter about an order."""
        return ledger.send(order)

    agent = Agent("chaos", tools=[read, transactional, idempotent, reconciled_write, blind_write])

    @procedure(tools=agent.tools)
    def onboard(call: Caller, tool: str, order: str) -> str:
        """Make the call that the model would, between a charge and a mail."""
        charge, mail = other_orders(order)
        call(idempotent, order=charge)
        result = call(agent.tools[tool], order=order)
        call(reconciled_write, order=mail)
        return result

    return [agent, onboard]


def other_orders(order: str) -> tuple[str, str]:
    """Those of a procedure's first and last steps."""
    return f"{order}-charge", f"{order}-mail"


async def model(turn: Turn) -> dict:
    """Calls the tool that the input names until it has succeeded, then answers with its result."""
    if turn.outputs and turn.outputs[-1]["ok"]:
        return say(turn.outputs[-1]["data"])
    wanted = json.loads(turn.input)
    return call(wanted["tool"], order=wanted["order"])


def work(database: str, ledger: Ledger, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    logging.basicConfig(level=logging.ERROR)
    engine = Engine(build_agents(ledger), database, lease=LEASE_SECONDS)
    # A worker does not start while its database is down. A supervisor would start it again.
    patience = {"stop": stop_after_delay(120), "wait": wait_fixed(0.2), "reraise": True}
    Retrying(retry=retry_if_exception_type(DatabaseError), **patience)(engine.open)
    try:
        with engine:
            engine.work(concurrency=CONCURRENCY)
    except LogRewound:
        raise SystemExit(REWOUND) from None
