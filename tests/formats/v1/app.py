"""The app that wrote the dumps beside it, and its model. It is frozen: a change here would hide a change of format."""

import os
import signal
from pathlib import Path

from pydantic import BaseModel

from workflow import Agent, Applied, NotApplied, ToolContext, ToolReport, tool
from workflow.testing import call, reasoning, say

# The outside world, in the current folder: a line for each effect.
LEDGER = Path("ledger.txt")
NOTE = '退款 isn\'t "late";\n\\ 100% \x00 🙂'


def act(ctx, effect):
    with LEDGER.open("a") as ledger:
        print(effect, ctx.operation_id, file=ledger)
    if os.environ.get("DIE_AFTER_THE_EFFECT"):
        os.kill(os.getpid(), signal.SIGKILL)


@tool(key="order_id", approval=lambda ctx, order_id, cents: cents > 10_000, sensitive="card")
def refund(ctx: ToolContext, order_id: str, cents: int) -> dict:
    """Refund an order."""
    act(ctx, f"refund:{order_id}")
    return {"refunded": cents, "card": "4242-4242"}


@refund.reconciler
def find_refund(ctx: ToolContext, order_id: str, cents: int) -> Applied | NotApplied:
    return Applied({"refunded": cents}) if ctx.operation_id in LEDGER.read_text() else NotApplied()


def mail_key(ctx: ToolContext, order_id: str) -> tuple[str, str]:
    return order_id, "receipt"


@tool(key=mail_key)
def mail(ctx: ToolContext, order_id: str) -> str:
    """Send an order's receipt."""
    act(ctx, f"mail:{order_id}")
    return "sent"


class Answer(BaseModel):
    request: str
    note: str
    reports: list[ToolReport]


agent = Agent("shop", model="scripted", instructions="Do as asked.", tools=[refund, mail], answer=Answer)


def model(turn):
    """Takes "refund ORDER CENTS" or "mail ORDER", makes that call, and answers."""
    if turn.items[-1].get("type") == "function_call_output":
        report = ToolReport(call_id=turn.output_ids[-1], status="ok")
        return say(Answer(request=turn.last_message, note=NOTE, reports=[report]))
    name, order_id, *cents = turn.last_message.split()
    return [reasoning(), call(name, order_id=order_id, **({"cents": int(cents[0])} if cents else {}))]
