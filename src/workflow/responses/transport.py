"""The default client's transport: aiohttp, with TCP keep-alive, which the SDK's own aiohttp transport cannot set."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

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
