"""Just enough HTTP/1.1 for API clients, with the control over the socket that faults need."""

import asyncio
import json
import secrets
import socket
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from http.client import responses as reason_phrases
from typing import Any, cast
from urllib.parse import parse_qsl

from workflow.testing.script import Json

_FILLER_BYTES = 250_000


@dataclass(frozen=True)
class Request:
    """One HTTP request. Header names are in lower case."""

    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    include: tuple[str, ...] = ()  # the query's, which can have several


class Connection(asyncio.Protocol):
    """One client, served a request at a time. When the client vanishes, its handler is cancelled."""

    def __init__(
        self,
        handle: Callable[["Connection", Request, bytes], Coroutine[Any, Any, None]],
        open_connections: set["Connection"],
    ) -> None:
        self._handle = handle
        self._open_connections = open_connections
        self._reader = asyncio.StreamReader()
        self._writable = asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._open_connections.add(self)
        self._task = asyncio.create_task(self._serve())

    def data_received(self, data: bytes) -> None:
        self._reader.feed_data(data)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        self._task.cancel()

    async def _serve(self) -> None:
        try:
            while not self.transport.is_closing():
                request, body = await self._read()
                await self._handle(self, request, body)
                if request.headers.get("connection") == "close":
                    break
        except (ValueError, asyncio.LimitOverrunError):
            self.send(400, b"Expected an HTTP/1.1 request with a Content-Length.", "text/plain")
        finally:
            self.transport.close()

    async def _read(self) -> tuple[Request, bytes]:
        first, *lines = (await self._reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
        method, target, _ = first.split(" ")
        path, _, query = target.partition("?")
        headers = {name.lower(): value.strip() for name, value in (line.split(":", 1) for line in lines)}
        if "transfer-encoding" in headers:
            raise ValueError("Chunked requests are not supported.")
        body = await self._reader.readexactly(int(headers.get("content-length", 0)))
        pairs = parse_qsl(query)
        include = tuple(value for name, value in pairs if name in ("include", "include[]"))
        return Request(method, path, dict(pairs), headers, include), body

    def send(self, status: int, body: bytes, content_type: str, headers: Mapping[str, str] | None = None) -> None:
        self._write(_head(status, content_type, {"content-length": str(len(body)), **(headers or {})}) + body)

    def send_json(self, value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        # ASCII escapes carry lone surrogates, which UTF-8 cannot.
        self.send(status, json.dumps(value).encode(), "application/json", headers)

    def start_stream(self, headers: Mapping[str, str]) -> None:
        self._write(_head(200, "text/event-stream", {"transfer-encoding": "chunked", **headers}))

    def send_event(self, event: Json) -> None:
        self._write_chunk(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    async def send_filler(self, status: int, size: int, *, as_event: bool) -> None:
        """One JSON string, sent only as fast as the client reads, so that the server holds little of it."""
        content_type = "text/event-stream" if as_event else "application/json"
        self._write(_head(status, content_type, {"transfer-encoding": "chunked"}))
        self._write_chunk(b'data: "' if as_event else b'"')
        piece = b"x" * _FILLER_BYTES
        for _ in range(size // _FILLER_BYTES):
            self._write_chunk(piece)
            await asyncio.sleep(0)  # a lost connection cancels this
            await self._writable.wait()
        self._write_chunk(b'"\n\n')
        self.end_stream()

    def _write_chunk(self, data: bytes) -> None:
        self._write(b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self) -> None:
        self._write(b"0\r\n\r\n")

    def _write(self, data: bytes) -> None:
        # asyncio logs a warning for repeated writes to a lost connection.
        if not self.transport.is_closing():
            self.transport.write(data)


def _head(status: int, content_type: str, headers: Mapping[str, str]) -> bytes:
    fields = {"content-type": content_type, "x-request-id": f"req_{secrets.token_hex(16)}", **headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} {reason_phrases.get(status, 'Unknown')}\r\n{lines}\r\n".encode()
