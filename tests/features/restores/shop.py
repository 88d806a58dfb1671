"""An app for real processes. Each refund is a line in the file "effects"."""

import time
from pathlib import Path

from workflow import Agent, Applied, NotApplied, ToolContext, tool

EFFECTS = Path("effects")


@tool(key="order_id", timeout=3, settle=0.5)
def refund(order_id: str, cents: int) -> str:
    with EFFECTS.open("a") as file:
        file.write(f"{order_id}\n")
    time.sleep(0.1)
    return order_id


@refund.reconciler
def find(ctx: ToolContext, order_id: str, cents: int) -> Applied | NotApplied:
    return Applied(order_id) if order_id in EFFECTS.read_text().split() else NotApplied()


clerk = Agent("clerk", tools=[refund])
