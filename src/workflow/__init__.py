"""A durable runner for OpenAI Responses API tool loops."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workflow.common.codes import Status as Status
    from workflow.common.errors import Blocked as Blocked
    from workflow.common.errors import DatabaseError as DatabaseError
    from workflow.common.errors import DecisionRefused as DecisionRefused
    from workflow.common.errors import DefinitionError as DefinitionError
    from workflow.common.errors import EndTask as EndTask
    from workflow.common.errors import InputError as InputError
    from workflow.common.errors import InvalidAnswer as InvalidAnswer
    from workflow.common.errors import LogRewound as LogRewound
    from workflow.common.errors import NotFound as NotFound
    from workflow.common.errors import ResultWithheld as ResultWithheld
    from workflow.common.errors import TaskConflict as TaskConflict
    from workflow.common.errors import ToolError as ToolError
    from workflow.common.errors import WorkflowError as WorkflowError
    from workflow.database.schema import outside_the_log as outside_the_log
    from workflow.definition.agent import Agent as Agent
    from workflow.definition.app import load_app as load_app
    from workflow.definition.caps import Cap as Cap
    from workflow.definition.context import Applied as Applied
    from workflow.definition.context import NotApplied as NotApplied
    from workflow.definition.context import ToolContext as ToolContext
    from workflow.definition.schema import ToolReport as ToolReport
    from workflow.definition.tool import Tool as Tool
    from workflow.definition.tool import tool as tool
    from workflow.engine.asynchronous import AsyncEngine as AsyncEngine
    from workflow.engine.blocking import Engine as Engine
    from workflow.engine.ledgers import AsyncLedger as AsyncLedger
    from workflow.engine.ledgers import Ledger as Ledger
    from workflow.engine.operator import Operator as Operator
    from workflow.features.batches.summary import BatchProgress as BatchProgress
    from workflow.features.batches.summary import BatchSummary as BatchSummary
    from workflow.features.mcp.tools import mcp_tools as mcp_tools
    from workflow.features.procedures.caller import Caller as Caller
    from workflow.features.procedures.definition import Procedure as Procedure
    from workflow.features.procedures.definition import procedure as procedure
    from workflow.features.tracing.logs import add_log_ids as add_log_ids
    from workflow.features.watch.events import Discarded as Discarded
    from workflow.features.watch.events import Finished as Finished
    from workflow.features.watch.events import StepStored as StepStored
    from workflow.features.watch.events import TextDelta as TextDelta
    from workflow.ledger.attachments import File as File
    from workflow.ledger.attachments import Image as Image
    from workflow.ledger.waits import Pending as Pending
    from workflow.ledger.waits import Sleep as Sleep
    from workflow.loop.task import Task as Task

# Loaded on first use, so that `workflow --help` pays for neither Pydantic nor SQLAlchemy.
_NAMES = {
    "features.batches.summary": "BatchProgress BatchSummary",
    "common.codes": "Status",
    "common.errors": "DatabaseError DecisionRefused DefinitionError EndTask InputError InvalidAnswer NotFound "
    "Blocked LogRewound ResultWithheld "
    "TaskConflict ToolError WorkflowError",
    "database.schema": "outside_the_log",
    "ledger.waits": "Pending Sleep",
    "features.watch.events": "Discarded Finished StepStored TextDelta",
    "ledger.attachments": "File Image",
    "loop.task": "Task",
    "definition.agent": "Agent",
    "definition.app": "load_app",
    "definition.caps": "Cap",
    "definition.context": "Applied NotApplied ToolContext",
    "features.mcp.tools": "mcp_tools",
    "features.procedures.caller": "Caller",
    "features.procedures.definition": "Procedure procedure",
    "definition.schema": "ToolReport",
    "definition.tool": "Tool tool",
    "engine.asynchronous": "AsyncEngine",
    "engine.blocking": "Engine",
    "engine.ledgers": "AsyncLedger Ledger",
    "engine.operator": "Operator",
    "features.tracing.logs": "add_log_ids",
}
_HOMES = {name: f"workflow.{module}" for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'workflow' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
