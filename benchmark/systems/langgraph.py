"""LangGraph: its functional API, with a task for each model call and each tool call, and `durability="sync"`.

This form favours it. A two-node StateGraph makes 17 commits a task instead of 10 and stores more, but waits for each
step's checkpoint, whereas a task's result is written in the background.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from langgraph.func import entrypoint, task

from ..job import Job
from ..setting import Setting
from ..workload import Item, Model, Payments, call_tool, tool_loop
from . import System

# As many as DBOS opens by default.
POOL_SIZE = 20


@asynccontextmanager
async def open_checkpointer(setting: Setting) -> AsyncIterator[Any]:
    # Imported here so that a restart pays for one driver only.
    if setting.entrant.database == "sqlite":
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        async with AsyncSqliteSaver.from_conn_string(setting.url.removeprefix("sqlite:///")) as saver:
            yield saver
    else:
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg.rows import dict_row
        from psycopg_pool import AsyncConnectionPool

        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        pool: Any = AsyncConnectionPool(setting.url, max_size=POOL_SIZE, kwargs=options, open=False)
        async with pool:
            yield AsyncPostgresSaver(pool)


@asynccontextmanager
async def start(setting: Setting, payments: Payments) -> AsyncIterator[System]:
    model = Model(setting.entrant.form)

    @task
    async def ask(history: list[Item]) -> list[Item]:
        return await model.ask(history)

    @task
    async def call(item: Item) -> Item:
        return await call_tool(payments, item)

    async with open_checkpointer(setting) as checkpointer:
        await checkpointer.setup()

        @entrypoint(checkpointer=checkpointer)
        async def support(prompt: str) -> str:
            return await tool_loop(prompt, ask, call)

        async def invoke(job: Job, prompt: str | None) -> object:
            return await support.ainvoke(prompt, {"configurable": {"thread_id": job.id}}, durability="sync")

        async def recover(jobs: list[Job]) -> list[object]:
            return [await invoke(job, None) for job in jobs]

        yield System(lambda job: invoke(job, job.prompt), recover)
