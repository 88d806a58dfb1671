"""A connection to one MCP server, which is made again after it breaks. No call is ever sent twice."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CallToolResult, RequestParamsMeta
from mcp.types import Tool as ListedTool

from workflow.common.errors import DefinitionError

# To start a server and list its tools. A package runner may have to install it first.
CONNECT_SECONDS = 60.0


class Unreachable(Exception):
    """No call was sent."""


class Server:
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
        try:
            async with asyncio.timeout(CONNECT_SECONDS), self.client() as client:
                return await _listed(client)
        except Exception as error:
            raise Unreachable(kind_of(error)) from None

    async def connection(self, *, fresh_list: bool = False) -> "ServerConnection":
        """With `fresh_list`, one that has just answered, so that a call does not go to a server that is gone."""
        loop = asyncio.get_running_loop()
        if (known := self._connections.get(loop)) and fresh_list and known.is_usable and known.has_connected:
            await known.list_again()
        if not ((known := self._connections.get(loop)) and known.is_usable):
            self._connections = {other: each for other, each in self._connections.items() if not other.is_closed()}
            known = self._connections[loop] = ServerConnection(self)
        await known.connected()
        return known


class ServerConnection:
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
    """Its text may hold the server's URL."""
    return kind_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else type(error).__name__
