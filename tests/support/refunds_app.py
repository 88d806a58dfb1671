"""An app for batches and workers. Each refund is a line in the file that REFUNDS names, outside the log."""

import os
import signal
import threading
import time
from pathlib import Path

from workflow import Agent, Applied, NotApplied, ToolContext, tool

SECONDS = float(os.environ.get("REFUND_TIMEOUT", "30"))

_paying = threading.Lock()


@tool(key="order_id", timeout=SECONDS, settle=0.1, max_attempts=10)
def refund(ctx: ToolContext, order_id: str) -> dict:
    """Refund an order."""
    with _paying:
        # No runner can stop a thread that is frozen on the line before its payment, so the payee checks the time.
        if time.time() > ctx.deadline:
            raise TimeoutError
        with open(os.environ["REFUNDS"], "a") as ledger:
            ledger.write(f"{order_id} {ctx.operation_id} {os.getpid()}\n")
        # The order `SIGKILL-1` has its process killed just after the money has moved, and `SIGSTOP-1` has it frozen.
        if order_id.startswith(("SIGKILL-", "SIGSTOP-")):
            signal.raise_signal(signal.Signals[order_id.partition("-")[0]])
    return {"refunded": order_id}


@refund.reconciler
def find_refund(ctx: ToolContext, order_id: str) -> Applied | NotApplied:
    found = f" {ctx.operation_id} " in Path(os.environ["REFUNDS"]).read_text()
    return Applied({"refunded": order_id}) if found else NotApplied()


support = Agent(name="support", model="scripted", tools=[refund])
