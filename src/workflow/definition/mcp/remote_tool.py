"""One tool of an MCP server: what is sent, and what each reply proves."""

import base64
from collections.abc import Callable
from typing import Any, cast

from mcp import MCPError
from mcp.types import CallToolResult, ContentBlock, ImageContent, RequestParamsMeta, TextContent
from mcp.types import Tool as ListedTool

from workflow.common.errors import ToolError
from workflow.definition.context import ToolContext
from workflow.definition.mcp.connection import Server, ServerConnection, Unreachable, kind_of
from workflow.ledger.attachments import Image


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
