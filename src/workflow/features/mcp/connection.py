"""Calls the tools of one MCP server, over a connection that is made again after it breaks. No call is sent twice."""

import asyncio
import base64
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CallToolResult, ContentBlock, ImageContent, RequestParamsMeta, TextContent
from mcp.types import Tool as ListedTool

from workflow.common.errors import DefinitionError, ToolError
from workflow.definition.context import ToolContext
from workflow.ledger.attachments import Image

if TYPE_CHECKING:
    from mcp import StdioServerParameters

# To start a server and list its tools. A package runner may have to install it first.
CONNECT_SECONDS = 60.0


class Unreachable(Exception):
    """The server could not be reached, so no call was sent."""


class Server:
    """An MCP server's address, and a connection to it for each event loop."""

    def __init__(self, address: object, headers: Mapping[str, str] | None) -> None:
        if isinstance(address, Sequence) and not isinstance(address, str) and address:
            command, *words = map(str, address)
            address = StdioServerParameters(command=command, args=words)
        self._address: str | StdioServerParameters
        # The rest of a URL or of a command line may hold a key.
        if isinstance(address, str) and address.startswith(("http://", "https://")):
            self._address, self.name = address, urlsplit(address).netloc.rpartition("@")[2]
        elif isinstance(address, StdioServerParameters) and not headers:
            self._address, self.name = address, os.path.basename(address.command)
        else:
            raise DefinitionError(
                'An MCP server is a URL, with any headers, or a command as a list: ["python", "server.py"].'
            )
        self._headers = dict(headers or {})
        self._connections: dict[asyncio.AbstractEventLoop, ServerConnection] = {}

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        async with AsyncExitStack() as stack:
            address: Any = self._address
            if isinstance(address, str):
                # A call that outlasts its timeout runs on, so that its late result is recorded.
                http = httpx2.AsyncClient(headers=self._headers, timeout=httpx2.Timeout(CONNECT_SECONDS, read=None))
                await stack.enter_async_context(http)
                address = streamable_http_client(address, http_client=http, keep_open_on_network_error=True)
            # A result that fails the server's own output schema is still the result of a call that succeeded.
            yield await stack.enter_async_context(Client(address, cache=None, validate_tool_results=False))

    async def list_once(self) -> dict[str, ListedTool]:
        """The server's tools by name, over a connection that is then closed."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS), self.client() as client:
                return await _listed(client)
        except Exception as error:
            raise Unreachable(kind_of(error)) from None

    async def connection(self, *, fresh_list: bool = False) -> "ServerConnection":
        """This event loop's connection, which is made if need be. Raises Unreachable.

        With `fresh_list`, it has just answered, so that a call does not go to a server that is gone.
        """
        loop = asyncio.get_running_loop()
        if (known := self._connections.get(loop)) and fresh_list and known.is_usable and known.has_connected:
            await known.list_again()
        if not ((known := self._connections.get(loop)) and known.is_usable):
            self._connections = {other: each for other, each in self._connections.items() if not other.is_closed()}
            known = self._connections[loop] = ServerConnection(self)
        await known.connected()
        return known


class ServerConnection:
    """One session with a server. Once it has failed, it is not used again."""

    def __init__(self, server: Server) -> None:
        self.tools: dict[str, ListedTool] = {}
        self._client: Client | None = None
        self._failure = "closed"
        self._tried, self._retired = asyncio.Event(), asyncio.Event()
        self._calls: set[asyncio.Task[CallToolResult]] = set()
        # One task enters and leaves the client, as its cancel scopes require.
        self._holder = asyncio.create_task(self._hold(server))

    @property
    def is_usable(self) -> bool:
        return not self._retired.is_set()

    @property
    def has_connected(self) -> bool:
        return self._client is not None

    async def connected(self) -> Client:
        await self._tried.wait()
        if self._client is None:
            raise Unreachable(self._failure)
        return self._client

    async def list_again(self) -> None:
        """Read the server's tools again. If that fails, the connection is retired."""
        try:
            self.tools = await _listed(await self.connected())
        except Exception:
            self._retired.set()

    async def call(self, name: str, arguments: dict[str, Any], meta: RequestParamsMeta | None) -> CallToolResult:
        client = await self.connected()
        self._calls.add(call := asyncio.create_task(client.call_tool(name, arguments, meta=meta)))
        call.add_done_callback(self._calls.discard)
        return await call

    async def _hold(self, server: Server) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS) as patience, server.client() as client:
                self.tools, self._client = await _listed(client), client
                patience.reschedule(None)
                self._tried.set()
                await self._retired.wait()
                while self._calls:  # their replies may yet come
                    await asyncio.wait(self._calls)
        except Exception as error:
            self._failure = kind_of(error)
        finally:
            self._client = None
            self._tried.set()
            self._retired.set()
            for call in self._calls:
                call.cancel()


async def _listed(client: Client) -> dict[str, ListedTool]:
    tools: dict[str, ListedTool] = {}
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        tools |= {each.name: each for each in page.tools}
        if not (cursor := page.next_cursor):
            return tools


def kind_of(error: BaseException) -> str:
    """The name of an error's class, to show in place of its text, which may hold the server's URL."""
    return kind_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else type(error).__name__


class RemoteTool:
    """One tool of a server, as it was listed when the agent was defined."""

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
