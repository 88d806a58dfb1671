"""What a type checker makes of the manual's examples, and of the public generics."""

import subprocess
import sys

import pytest

from tests.test_docs import PAGES, blocks

# A line that must be refused carries an ignore, which is itself an error if nothing is refused.
GENERICS = """
from typing import Any, Literal, assert_type
from pydantic import BaseModel
from workflow import Agent, AsyncEngine, AsyncLedger, Engine, Ledger, Pending, Task, ToolContext, tool

class Verdict(BaseModel):
    cents: int

class Shop:
    @tool(effect="read")
    def price(self, item: str) -> int:
        return 1

@tool(key="order_id")
def refund(ctx: ToolContext[Shop], order_id: str) -> Verdict:
    assert_type(ctx.deps, Shop)
    return Verdict(cents=len(ctx.operation_id))

assert_type(refund(ToolContext.for_test(deps=Shop()), "42"), Verdict)
refund(ToolContext.for_test(), 42)  # type: ignore[arg-type]
assert_type(Shop().price("nails"), int)

judge, talker = Agent("judge", tools=[refund, Shop().price], answer=Verdict), Agent("talker")
agents: list[Agent] = [judge, talker]
engine = Engine(agents)
assert_type(engine.run(judge, "Hi").answer, Verdict | None)
engine.run(judge, "Hi").answer.cents  # type: ignore[union-attr]
assert_type(engine.run(talker, "Hi").answer, str | None)
assert_type(engine.submit(judge, "Hi"), Task[Verdict])
Agent("second", tools=judge.tools)
assert_type(engine.run("judge", "Hi"), Task[Any])
assert_type(Agent("lister", answer=list[Verdict]), Agent[list[Verdict]])
assert_type(Agent("either", answer=Verdict | int), Agent[Verdict | int])
assert_type(Agent("chooser", answer=Literal["yes", "no"]), Agent[Literal["yes", "no"]])

async def main(engine: AsyncEngine) -> None:
    assert_type(await engine.run(judge, "Hi"), Task[Verdict])

@tool(key="order_id")
async def ship(ctx: ToolContext, order_id: str) -> Verdict | Pending:
    return Pending()

@tool(effect="read")
async def count(item: str) -> int:
    return 1

@tool(key="to")
def mail(ctx: ToolContext, to: str) -> None: ...

@tool(effect="read")
def today() -> str:
    return "Monday"

async def wrapped(ledger: Ledger, on_loop: AsyncLedger) -> None:
    assert_type(ledger.wrap(refund)(order_id="42"), Verdict)
    ledger.wrap(refund)(42)  # type: ignore[arg-type]
    assert_type(ledger.wrap(ship)("42"), Verdict)
    assert_type(ledger.wrap(count)("nails"), int)
    assert_type(ledger.wrap(Shop().price)("nails"), int)
    assert_type(ledger.wrap(mail)("Ann"), None)
    ledger.wrap(mail)(to=1)  # type: ignore[arg-type]
    assert_type(ledger.wrap(today)(), str)
    ledger.wrap(today)(1)  # type: ignore[call-arg]
    assert_type(ledger.wrap("refund")("42"), Any)
    assert_type(await on_loop.wrap(refund)("42"), Verdict)
    assert_type(await on_loop.wrap(ship)("42"), Verdict)
    assert_type(await on_loop.wrap(count)("nails"), int)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)  # with no cache, mypy reads the SDK and Stripe's client
def test_the_examples_and_the_generics_pass_mypy(tmp_path, pytestconfig):
    (tmp_path / "generics.py").write_text(GENERICS)
    for name, page in PAGES.items():
        source = ""
        for block in blocks(page, "python"):
            source += "\n" * (block.line - source.count("\n")) + block.text  # errors have the page's line numbers
        (tmp_path / f"page_{name.replace('/', '_').replace('-', '_').removesuffix('.md')}.py").write_text(source)

    # The examples name some clients that stand for the reader's own.
    options = ["--config-file=", "--check-untyped-defs", "--warn-unused-ignores", "--disable-error-code=name-defined"]
    options.append("--disable-error-code=import-untyped")
    cache = f"--cache-dir={pytestconfig.rootpath / '.mypy_cache' / 'manual'}"
    checked = subprocess.run([sys.executable, "-m", "mypy", *options, cache, tmp_path], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
