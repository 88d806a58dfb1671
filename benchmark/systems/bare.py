"""The hand-written loop, with no durability."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from ..setting import Setting
from ..workload import Model, Payments, call_tool, tool_loop
from . import System


@asynccontextmanager
async def start(setting: Setting, payments: Payments) -> AsyncIterator[System]:
    model = Model(setting.entrant.form)
    yield System(lambda job: tool_loop(job.prompt, model.ask, partial(call_tool, payments)))
