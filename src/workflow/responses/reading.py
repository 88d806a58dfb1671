"""Reads the body of a reply, whole or as events, and stops at a limit on its size."""

from collections.abc import AsyncIterator

import httpx2

# The longest stream of text is about 40 MB, at one event for each token, and an image is a few MB.
MAX_REPLY_BYTES = 100_000_000


class TooLarge(Exception):
    pass


async def chunks_of(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Counted after decompression."""
    declared, size = response.headers.get("content-length", ""), 0
    if declared.isdecimal() and int(declared) > MAX_REPLY_BYTES:
        raise TooLarge
    async for chunk in response.aiter_bytes():
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            raise TooLarge
        yield chunk


class EventReader:
    """Server-sent events. Only their data is read, since each names its own type there."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()

    def feed(self, chunk: bytes) -> list[str]:
        """The data of each event that this chunk completes."""
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
            elif self._data and not line.strip():
                events.append(self._data.decode(errors="replace").strip())
                self._data.clear()
        return [data for data in events if data]
