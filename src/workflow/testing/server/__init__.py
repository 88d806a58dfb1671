"""A scripted Responses API over real HTTP on loopback."""

from workflow.testing.server.scripted import ScriptedServer

__all__ = ["ScriptedServer"]
