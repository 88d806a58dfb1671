"""What every system runs: the same request, the same tool and the same loop."""

import asyncio
import json
import os
import secrets
import signal
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from openai import AsyncOpenAI, DefaultAioHttpClient

from .job import ANSWER

Item = dict[str, Any]

MODEL = "gpt-6-astra"
INSTRUCTIONS = "You work in customer support. Refund each item that the customer names, then confirm in one sentence."
REFUND = {
    "type": "function",
    "name": "refund",
    "description": "Refund one item of an order.",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"item": {"type": "string"}, "cents": {"type": "integer"}},
        "required": ["item", "cents"],
        "additionalProperties": False,
    },
}
CENTS = 500
# What a procedure does, in turn. Each is one line in the ledger of effects.
STEPS = ("charge", "provision", "welcome")


class Payments:
    """The outside world: each refund is a line in a ledger file, which the parent process counts."""

    def __init__(self, ledger: Path, *, result_bytes: int, kill_inside: int, time_refunds: bool = False) -> None:
        self.ledger = ledger
        self.file = ledger.open("ab", buffering=0)
        self.result_bytes = result_bytes
        self.kill_inside = kill_inside
        self.inside = 0
        self.time_refunds = time_refunds
        self.cpu_at_refunds: list[float] = []

    async def refund(self, item: str, cents: int) -> Item:
        self.file.write(f"{item}\n".encode())
        if self.time_refunds:
            self.cpu_at_refunds.append(time.process_time())
        if self.kill_inside:
            # Hold each task just after its effect, and die once enough of them are here.
            self.inside += 1
            if self.inside == self.kill_inside:
                os.kill(os.getpid(), signal.SIGKILL)
            await asyncio.Event().wait()
        return self.receipt(cents)

    def blocking_refund(self, item: str, cents: int) -> Item:
        self.file.write(f"{item}\n".encode())
        return self.receipt(cents)

    def receipt(self, cents: int) -> Item:
        # Random, so that compression flatters nobody.
        return {"cents": cents, "receipt": secrets.token_urlsafe(self.result_bytes)[: self.result_bytes]}

    @cached_property
    def refunded_before_restart(self) -> set[str]:
        return set(self.ledger.read_text().split())


class Model:
    """One model call through the SDK: `responses.create` as it comes, or as ours does it: raw JSON over aiohttp."""

    clients: ClassVar[list[AsyncOpenAI]] = []

    def __init__(self, form: str | None) -> None:
        self.client = AsyncOpenAI(max_retries=0, http_client=DefaultAioHttpClient() if form == "raw" else None)
        self.form = form
        self.clients.append(self.client)

    @classmethod
    async def close_all(cls) -> None:
        for client in cls.clients:
            await client.close()

    async def ask(self, history: list[Item]) -> list[Item]:
        body: Item = {"model": MODEL, "instructions": INSTRUCTIONS, "tools": [REFUND], "input": history, "store": False}
        if self.form == "raw":
            reply: Any = await self.client.post("/responses", body=body, cast_to=object)
            return list(reply["output"])
        response = await self.client.responses.create(**body)
        return [item.to_dict() for item in response.output]


def answer_for(receipts: list[Item]) -> str:
    """A procedure's answer, which is right only if each step's result came back."""
    return ANSWER if all(receipt["cents"] == CENTS for receipt in receipts) else f"Wrong receipts: {receipts}"


async def call_tool(payments: Payments, call: Item) -> Item:
    result = await payments.refund(**json.loads(call["arguments"]))
    return {"type": "function_call_output", "call_id": call["call_id"], "output": json.dumps(result)}


async def tool_loop(
    prompt: str, ask: Callable[[list[Item]], Awaitable[list[Item]]], call: Callable[[Item], Awaitable[Item]]
) -> str:
    """The hand-written loop. A peer makes it durable by passing its own steps."""
    history: list[Item] = [{"role": "user", "content": prompt}]
    while True:
        output = await ask(history)
        calls = [item for item in output if item["type"] == "function_call"]
        if not calls:
            return str(output[-1]["content"][0]["text"])
        history = history + output + [await call(item) for item in calls]
