"""`mcp_tools`: the declared tools of an MCP server, each guarded like one of your own."""

from __future__ import annotations

import asyncio
import base64
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from mcp import MCPError
from mcp.types import CallToolResult, ContentBlock, ImageContent, RequestParamsMeta, TextContent
from mcp.types import Tool as ListedTool

from workflow.common.errors import DefinitionError, ToolError
from workflow.common.threads import helper_threads
from workflow.definition import options
from workflow.definition.context import ToolContext
from workflow.definition.tool import Tool, ToolOptions
from workflow.features.mcp.connection import Server, ServerConnection, Unreachable, kind_of
from workflow.ledger.attachments import Image

if TYPE_CHECKING:
    from mcp import StdioServerParameters


class McpToolOptions(ToolOptions, total=False):
    strict: bool
    declined: Callable[[str], bool]  # given the text of an error: whether that call did nothing


def mcp_tools(
    server: str | Sequence[str | os.PathLike[str]] | StdioServerParameters,
    declared: Mapping[str, McpToolOptions],
    *,
    headers: Mapping[str, str] | None = None,
) -> list[Tool]:
    """Connects to a URL, or starts a command, and gives the declared tools in order. Any others are not offered."""
    try:
        from workflow.features.mcp.connection import Server, Unreachable
    except ImportError as error:
        raise DefinitionError(f"mcp_tools needs the extra mcp ({error}). Run: pip install 'mcp>=2.4'") from None
    if not isinstance(declared, Mapping) or not all(isinstance(each, Mapping) for each in declared.values()):
        raise DefinitionError('Declare MCP tools by name, each with its options: {"refund": {"key": "order_id"}}.')
    remote = Server(server, headers)
    try:
        # In a thread, since the caller's may be running an event loop.
        listed = helper_threads.submit(lambda: asyncio.run(remote.list_once())).result()
    except Unreachable as error:
        raise DefinitionError(
            f"The MCP server {remote.name} did not list its tools ({error}). Check its address, or its command."
        ) from None
    tools = []
    for name, given in declared.items():
        if name not in listed:
            raise DefinitionError(f"The MCP server {remote.name} has no tool {name!r}. It has: {', '.join(listed)}.")
        own: dict[str, Any] = {"name": name, "description": listed[name].description or "", "strict": False, **given}
        if (declined := own.pop("declined", None)) is not None:
            with options.defining(f"Tool {name!r}"):
                options.check_callable("declined", declined, ("text",))
        source = RemoteTool(remote, listed[name], declined)
        tool = Tool.from_schema(schema=listed[name].input_schema, function=source.call, **own)
        tool.ask_source = source.change
        tools.append(tool)
    return tools


class RemoteTool:
    def __init__(self, server: Server, listed: ListedTool, declined: Callable[[str], bool] | None) -> None:
        self._server, self._listed, self._declined = server, listed, declined

    async def change(self) -> str | None:
        """How the server's tool now differs from the one that the model was offered."""
        return self._change_in(await self._server.connection(fresh_list=True))

    def _change_in(self, connection: ServerConnection) -> str | None:
        today = connection.tools.get(self._listed.name)
        if today and today.input_schema == self._listed.input_schema:
            return None
        how = "has another schema for it" if today else "no longer has it"
        return f"the MCP server {self._server.name} {how}. Check its declaration, and start this process again."

    async def call(self, ctx: ToolContext, /, **arguments: Any) -> Any:
        try:
            connection = await self._server.connection()
        except Unreachable as error:
            message = f"The MCP server {self._server.name} cannot be reached ({error}). Nothing was sent."
            raise ToolError("SERVER_UNAVAILABLE", message, retryable=True) from None
        if self._change_in(connection):  # on a connection that was made after `change` was asked
            raise ToolError("SERVER_UNAVAILABLE", "The MCP server has changed. Nothing was sent.", retryable=True)
        ids = {"workflow/operation_id": ctx.operation_id, "workflow/idempotency_key": ctx.idempotency_key}
        try:
            reply = await connection.call(
                self._listed.name, arguments, cast(RequestParamsMeta, ids) if ctx.operation_id else None
            )
        except Exception as error:
            code = f" {error.code}" if isinstance(error, MCPError) else ""
            raise RuntimeError(f"The MCP server {self._server.name} gave no result: {kind_of(error)}{code}") from None
        if not reply.is_error:
            return _result(reply)
        text = "\n".join(part.text for part in reply.content if isinstance(part, TextContent))
        # A server reports any exception this way, even one that came after the effect.
        if ctx.operation_id is None or (self._declined and self._declined(text) is True):
            raise ToolError("MCP_ERROR", text)
        raise RuntimeError(f"The MCP server {self._server.name} reported an error: {text}")


def _result(reply: CallToolResult) -> Any:
    if reply.structured_content is not None:
        return reply.structured_content
    parts = [_part(each) for each in reply.content]
    return parts[0] if len(parts) == 1 else parts or None


def _part(block: ContentBlock) -> Any:
    if isinstance(block, TextContent):
        return block.text
    if isinstance(block, ImageContent):
        try:
            return Image(base64.b64decode(block.data))
        except ValueError:
            return {"unavailable": "This picture cannot be read."}
    return block.model_dump(mode="json", by_alias=True, exclude_none=True)
