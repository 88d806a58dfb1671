import asyncio

from agents import Agent, Runner, SQLiteSession, function_tool, set_tracing_disabled

from workflow import AsyncLedger

from .shop import LOG, MODEL, bare_refund, refund


async def run(prompt, function):
    billing = Agent(name="billing", model=MODEL, tools=[function_tool(function)])
    triage = Agent(name="triage", model=MODEL, handoffs=[billing])
    return (await Runner.run(triage, prompt, session=SQLiteSession("ticket-7", "session.db"))).final_output


async def guarded_run(prompt):
    async with AsyncLedger([refund], LOG) as ledger:
        return await run(prompt, ledger.wrap(refund))


def main(prompt, guarded):
    set_tracing_disabled(True)
    return asyncio.run(guarded_run(prompt) if guarded else run(prompt, bare_refund))
