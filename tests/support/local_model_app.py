"""An app small enough for a tiny real model. Its ledger is a file in the working directory."""

import os
import signal

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from workflow import Agent, tool


# Each call is a new operation, so nothing but the log stands between a resume and a second refund.
@tool(scope="call")
def refund_order(order_id: str) -> dict:
    """Refund an order by its id."""
    with open("ledger.txt", "a") as ledger:
        print(order_id, file=ledger)
    return {"status": "refunded"}


async def die_if_asked(request):
    if os.environ.get("DIE_BEFORE_SENDING_THE_RESULT") and b"function_call_output" in request.content:
        os.kill(os.getpid(), signal.SIGKILL)


agent = Agent(
    name="refunds",
    tools=[refund_order],
    first_tool_choice="required",
    max_turns=4,
    request_options={"temperature": 0},
    delivery=os.environ.get("DELIVERY", "plain"),
    client=AsyncOpenAI(http_client=DefaultAsyncHttpxClient(event_hooks={"request": [die_if_asked]})),
)
