"""The app that the real commands load. Its tool is a plain `def`, as most people write one."""

import os
from pathlib import Path
from typing import Any

from workflow import Agent, tool

from .setting import LEDGER_VARIABLE, Setting
from .workload import INSTRUCTIONS, MODEL, Payments

payments = Payments(Path(os.environ[LEDGER_VARIABLE]), result_bytes=Setting.result_bytes, kill_inside=0)


@tool(key="item")
def refund(item: str, cents: int) -> dict[str, Any]:
    """Refund one item of an order."""
    return payments.blocking_refund(item, cents)


support = Agent(name="support", model=MODEL, instructions=INSTRUCTIONS, tools=[refund])
