"""DBOS: an async workflow, called directly (no queue), with a step for each model call and each tool call."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from dbos import DBOS, SetWorkflowID

from ..job import Job
from ..setting import Setting
from ..workload import Item, Model, Payments, call_tool, tool_loop
from . import System

# The default of one second would be counted as recovery time.
POLL_SECONDS = 0.01


def configure(setting: Setting) -> None:
    if setting.entrant.database == "sqlite":
        # DBOS leaves SQLite on its rollback journal. WAL is as durable and faster, and the others use it.
        with closing(sqlite3.connect(setting.url.removeprefix("sqlite:///"))) as connection:
            connection.execute("PRAGMA journal_mode=WAL")
    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": setting.url,
            "application_version": "1",
            "enable_otlp": False,
            "log_level": "ERROR",
            # Saves a round trip per statement.
            "db_engine_kwargs": {"pool_pre_ping": False},
        }
    )


@asynccontextmanager
async def start(setting: Setting, payments: Payments) -> AsyncIterator[System]:
    model = Model(setting.entrant.form)
    configure(setting)

    @DBOS.step()
    async def ask(history: list[Item]) -> list[Item]:
        return await model.ask(history)

    @DBOS.step()
    async def call(item: Item) -> Item:
        return await call_tool(payments, item)

    @DBOS.workflow()
    async def support(prompt: str) -> str:
        return await tool_loop(prompt, ask, call)

    async def run(job: Job) -> object:
        with SetWorkflowID(job.id):
            return await support(job.prompt)

    async def recover(jobs: list[Job]) -> list[object]:
        # `launch` has restarted them already.
        return [
            await (await DBOS.retrieve_workflow_async(job.id)).get_result(polling_interval_sec=POLL_SECONDS)
            for job in jobs
        ]

    DBOS.launch()
    yield System(run, recover)
