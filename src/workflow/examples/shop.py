"""The app that the manual's guides practise on. It needs no API key, and its refunds are lines in ./payments.txt.

Its refund has no reconciler, so that a crash leaves something for an operator to do.
"""

import os
import signal

from workflow import Agent, ToolContext, ToolError, tool
from workflow.examples.practice import practice_client

APPROVAL_ABOVE_CENTS = 10_000


@tool(key="order_id", approval=lambda ctx, order_id, cents: cents > APPROVAL_ABOVE_CENTS)
def refund(ctx: ToolContext, order_id: str, cents: int) -> dict[str, int]:
    """Refund an order."""
    if order_id.startswith("X"):
        raise ToolError("ORDER_NOT_FOUND", "No such order")
    with open("payments.txt", "a", encoding="utf-8") as payments:
        print(order_id, cents, ctx.operation_id, file=payments)
    if os.environ.get("CRASH"):
        os.kill(os.getpid(), signal.SIGKILL)
    return {"refunded": cents}


agent = Agent("shop", instructions="Refund what the customer asks for.", tools=[refund], client=practice_client())
