"""`Ledger`: the blocking face of `AsyncLedger`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self, Unpack

from workflow.definition.ledger_agent import HasAgent
from workflow.definition.tool import Tool
from workflow.engine.blocking import run_blocking
from workflow.engine.direct.asynchronous import AsyncLedger, LedgerOptions
from workflow.features.direct.wrapping import CallOptions, WrapOptions, Wrapping


class Ledger(HasAgent):
    """Guards tools that another program calls. Any number of threads may share one, and it needs no model."""

    def __init__(self, tools: Iterable[Tool], database: str | None = None, **options: Unpack[LedgerOptions]) -> None:
        self._ledger = AsyncLedger(tools, database, **options)
        self.agent, self.operator = self._ledger.agent, self._ledger.operator

    def __enter__(self) -> Self:
        run_blocking(self._ledger.__aenter__)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run_blocking(partial(self._ledger.__aexit__, kind, error, traceback))

    def prepare(self) -> None:
        """Check the database and the tools' keys, and enter the lifespan. The first call does this too."""
        run_blocking(self._ledger.prepare)

    def close(self) -> None:
        """Let running tools finish and be recorded, and give up the lease."""
        run_blocking(self._ledger.close)

    def call(self, tool: Tool | str, arguments: Mapping[str, Any], **options: Unpack[CallOptions]) -> Any:
        """Returns the result as JSON, raises the tool's ToolError, or raises Blocked. It is safe to call again."""
        return run_blocking(partial(self._ledger.call, tool, arguments, **options))

    def wrap(self, tool: Tool | str, **options: Unpack[WrapOptions]) -> Callable[..., Any]:
        """A plain function with the tool's name, docstring and signature, less `ctx`, that goes through `call`."""
        wrapping = Wrapping(self._ledger.tool(tool), options)
        return wrapping.blocking(lambda *call: run_blocking(partial(self._ledger.call_with_json, *call)))
