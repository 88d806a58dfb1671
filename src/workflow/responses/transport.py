"""The default client's transport: aiohttp, with TCP keep-alive, which the SDK's own aiohttp transport cannot set."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import aiohttp
import httpx2
import openai

# A NAT forgets a connection that is silent for two minutes, and a plain request is silent until its reply is whole.
KEEP_ALIVE_SECONDS = 30
# The SDK reads the whole of an error's body, before anything else can limit it.
_MAX_ERROR_BYTES = 1_000_000
# macOS has the second name for the first.
_KEEP_ALIVE_TIMERS = ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")


class KeptAliveTransport(httpx2.AsyncBaseTransport):
    def __init__(self, proxy: str | None) -> None:
        self._proxy, self._ssl = proxy, httpx2.create_ssl_context()
        self._session: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._session is None:
            limits = openai.DEFAULT_CONNECTION_LIMITS
            connector = aiohttp.TCPConnector(
                ssl=self._ssl,
                limit=limits.max_connections or 0,
                keepalive_timeout=limits.keepalive_expiry,
                socket_factory=_kept_alive,
            )
            self._session = aiohttp.ClientSession(connector=connector, auto_decompress=False)
        seconds = request.extensions["timeout"]
        with _as_httpx_errors():
            reply = await self._session.request(
                request.method,
                str(request.url),
                headers=request.headers.multi_items(),
                data=await request.aread() or None,
                allow_redirects=False,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(
                    sock_connect=seconds["connect"], sock_read=seconds["read"], connect=seconds["pool"]
                ),
            )
        return httpx2.Response(reply.status, headers=reply.raw_headers, stream=_Body(reply))

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


class DirectClient(openai.DefaultAsyncHttpxClient):
    """Hands the SDK's requests straight to the transport.

    The client's own merging of headers, cookies and parameters is a tenth of a task's CPU, and has nothing to merge
    here. aiohttp keeps the cookies.
    """

    def __init__(self, transport: KeptAliveTransport) -> None:
        super().__init__(transport=transport)
        self._direct = transport
        self._accepted = ("Accept-Encoding", self.headers["Accept-Encoding"])

    def build_request(self, method: str, url: httpx2.URL | str, **given: Any) -> httpx2.Request:
        if given.get("files") or given.get("data") or given.get("params") or not isinstance(given["headers"], list):
            return super().build_request(method, url, **given)
        return httpx2.Request(
            method,
            _parsed(url),
            headers=_prepared(*given["headers"], self._accepted),
            content=given.get("content"),
            extensions={"timeout": httpx2.Timeout(given["timeout"]).as_dict()},
        )

    async def send(self, request: httpx2.Request, *, stream: bool = False, **given: Any) -> httpx2.Response:
        if stream and not given:
            try:
                response = await self._direct.handle_async_request(request)
            except httpx2.RequestError as error:
                error.request = request
                raise
            if not response.has_redirect_location:
                response.request = request
                return response
            await response.aclose()  # nothing ran, so the request may go again, this time to be followed
        return await super().send(request, stream=stream, **given)


_parsed = lru_cache(maxsize=16)(httpx2.URL)


@lru_cache(maxsize=4)
def _prepared(*headers: tuple[str, str]) -> httpx2.Headers:
    """One request's are the next one's, and each request takes a copy."""
    return httpx2.Headers(headers)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._reply = reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        with _as_httpx_errors():
            while chunk := await self._reply.content.readany():
                yield chunk
                size += len(chunk)
                if self._reply.status >= 300 and size > _MAX_ERROR_BYTES:
                    return

    async def aclose(self) -> None:
        self._reply.release()


def _kept_alive(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for timer in filter(None, (getattr(socket, name, None) for name in _KEEP_ALIVE_TIMERS)):
        made.setsockopt(socket.IPPROTO_TCP, timer, KEEP_ALIVE_SECONDS)
    return made


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError) as error:
        raise httpx2.TransportError(type(error).__name__) from error
