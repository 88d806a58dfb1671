"""A test kit for agents and their tools: a strict, scripted stand-in for the Responses API."""

from workflow.testing.clock import SettableClock
from workflow.testing.script import (
    Fault,
    Hold,
    Reply,
    ScriptError,
    Turn,
    call,
    code_interpreter,
    compaction,
    file_search,
    mcp_approval,
    mcp_call,
    raw_call,
    reasoning,
    refuse,
    say,
    web_search,
)
from workflow.testing.server import ScriptedServer

__all__ = [
    "Fault",
    "Hold",
    "Reply",
    "ScriptError",
    "ScriptedServer",
    "SettableClock",
    "Turn",
    "call",
    "code_interpreter",
    "compaction",
    "file_search",
    "mcp_approval",
    "mcp_call",
    "raw_call",
    "reasoning",
    "refuse",
    "say",
    "web_search",
]
