"""Passes one response's text on to watchers as it arrives. Losing any of it costs them time and nothing else."""

import asyncio
import logging
from contextlib import suppress

from workflow.common.errors import InputError
from workflow.common.text import storable
from workflow.database.writer import Writer
from workflow.features.watch.storage import OpenRequest, Piece, write_all

# The pieces of every response in the process then share a commit, and a quick response needs none.
_GATHERING_SECONDS = 0.05

logger = logging.getLogger("workflow")


class LiveText:
    def __init__(self, writer: Writer, request: OpenRequest) -> None:
        self._writer, self._request = writer, request
        self._gathered: list[str] = []
        self._pieces = 0
        self._sending: asyncio.Task[None] | None = None

    def add(self, text: str) -> None:
        self._gathered.append(text)
        self._sending = self._sending or asyncio.create_task(self._send())

    def end(self) -> None:
        if self._sending:
            self._sending.cancel()
        if self._pieces:
            with suppress(InputError):  # the engine has closed
                self._writer.submit(write_all, self._request)

    async def _send(self) -> None:
        loop = asyncio.get_running_loop()
        while self._gathered:
            await asyncio.sleep(_GATHERING_SECONDS - loop.time() % _GATHERING_SECONDS)
            piece = Piece(*self._request, self._pieces, storable("".join(self._gathered)))
            self._gathered, self._pieces = [], self._pieces + 1
            try:
                await self._writer.submit_async(write_all, piece)
            except Exception as error:
                logger.warning("Watchers of task %s must wait for its whole response: %s", piece.task_id, error)
                return  # and `_sending` stays, so that no piece follows the gap
        self._sending = None
