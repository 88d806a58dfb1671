"""Calls to one provider. Each is one HTTP attempt, and its failure is a value."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import httpx2
import openai
from openai import AsyncOpenAI, AsyncStream, RequestOptions

from workflow.core.codes import NoReplyCause
from workflow.core.text import MAX_DEPTH, Json, dumps, is_name, loads, too_deep
from workflow.responses.client import web_address
from workflow.responses.credentials import items_without, sent_credentials, text_without, value_without, watched
from workflow.responses.failures import classify, stream_error
from workflow.responses.replies import ModelReply, NoReply, field_of
from workflow.responses.streams import Gathering

SDK_VERSION = openai.__version__

_DEFAULT_TIMEOUT_SECONDS = 600.0


class Model:
    """Posts and reads raw JSON, so that the log holds what was on the wire and not the SDK's reading of it."""

    def __init__(self, client: AsyncOpenAI, secrets: Sequence[str]) -> None:
        self._client = watched(client)
        self._secrets = secrets
        # Left to each request, joining the URL and copying the options' defaults take a tenth of a task's CPU.
        self._responses_url = str(client._prepare_url("/responses"))
        self._options: RequestOptions = {"headers": {}, "params": {}, "max_retries": 0, "timeout": client.timeout}
        # As the SDK's own `responses` methods do: the API key, never an admin key.
        self._options["security"] = {"bearer_auth": True}
        self.provider = str(web_address(client.base_url, "The client's base_url"))
        timeout = client.timeout if isinstance(client.timeout, int | float | None) else client.timeout.read
        self.timeout_seconds = float(timeout or _DEFAULT_TIMEOUT_SECONDS)
        # The client's own timeout is for each read. With aiohttp, it does not cover an upload that stalls.
        self._patience_seconds = timeout and 2 * timeout

    async def create(
        self, body: Json, on_id: Callable[[str], None], on_text: Callable[[str], None]
    ) -> ModelReply | NoReply:
        if body.get("stream"):
            reply = await self._stream(body, Gathering(on_id, on_text))
        else:
            reply = self._reply(await self._call(self._responses_url, body))
        if isinstance(reply, ModelReply) and isinstance(error := reply.wire.get("error"), dict):
            miss = replace(stream_error(error), request_id=reply.request_id, partial=reply.wire["output"])
            if miss.cause is NoReplyCause.UNAVAILABLE:
                return miss  # the account's fault, which must not fail one task after another
        return reply

    async def fetch(self, response_id: str) -> ModelReply | NoReply:
        return self._reply(await self._call(f"/responses/{quote(response_id, safe='')}"))

    async def cancel(self, response_id: str) -> ModelReply | NoReply:
        """The response as it really ended: completion may have won the race."""
        reply = self._reply(await self._call(f"/responses/{quote(response_id, safe='')}/cancel", {}))
        return reply if isinstance(reply, ModelReply) else await self.fetch(response_id)

    async def new_conversation(self) -> str | NoReply:
        found = await self._call("/conversations", {})
        if isinstance(found, NoReply):
            return found
        conversation = field_of(found[0], "id")
        return (
            str(conversation) if is_name(conversation) else NoReply(NoReplyCause.TRANSIENT, "A conversation had no id.")
        )

    async def conversation_ends_with(self, conversation: str, item_id: object) -> bool:
        """An `item_id` of None asks whether it is empty. False too if the items cannot be read."""
        found = await self._call(f"/conversations/{quote(conversation, safe='')}/items?order=desc&limit=1")
        items = None if isinstance(found, NoReply) else field_of(found[0], "data")
        expected = [] if item_id is None else [item_id]
        return isinstance(items, list) and [field_of(item, "id") for item in items[:1]] == expected

    async def _call(self, path: str, body: Json | None = None) -> tuple[Any, str, str | None] | NoReply:
        """The reply's JSON, its text and its request id. A body makes it a POST."""
        try:
            async with asyncio.timeout(self._patience_seconds):
                if body is None:
                    response = await self._client.get(path, cast_to=httpx2.Response, options=self._options)
                else:
                    content = dumps(body).encode()
                    response = await self._client.post(
                        path, cast_to=httpx2.Response, content=content, options=self._options
                    )
            text = response.content.decode(errors="replace")
            return loads(text), text, response.headers.get("x-request-id")
        except Exception as error:
            return self._scrubbed(classify(error))

    async def _stream(self, body: Json, gathering: Gathering) -> ModelReply | NoReply:
        request_id = None
        miss = NoReply(NoReplyCause.TRANSIENT, "The stream ended before the response did.")
        try:
            async with asyncio.timeout(self._patience_seconds):
                stream = await self._client.post(
                    self._responses_url,
                    cast_to=object,
                    content=dumps(body).encode(),
                    options=self._options,
                    stream=True,
                    stream_cls=AsyncStream[object],
                )
            request_id = stream.response.headers.get("x-request-id")
            async with stream:
                async for event in stream:
                    gathering.take(event)
        except Exception as error:
            miss = classify(error)
        if gathering.response is not None:
            text = _as_json(gathering.response)
            return self._reply((gathering.response if text else None, text, request_id))
        if gathering.error:
            miss = stream_error(gathering.error)
        partial = gathering.partial()
        text = _as_json(partial)
        kept = items_without(partial, self._secrets) if text and not too_deep(partial, text) else None
        return self._scrubbed(replace(miss, request_id=miss.request_id or request_id, partial=kept))

    def _reply(self, found: tuple[Any, str, str | None] | NoReply) -> ModelReply | NoReply:
        if isinstance(found, NoReply):
            return found
        wire, text, request_id = found
        output = field_of(wire, "output") or []
        is_response = is_name(field_of(wire, "id")) and isinstance(wire.get("status"), str) and isinstance(output, list)
        if not is_response or not all(isinstance(item, dict) for item in output):
            miss = NoReply(NoReplyCause.TRANSIENT, "The reply is not a response with an id, a status and output.")
            error = field_of(wire, "error")  # gateways send their errors under HTTP 200
            miss = stream_error(error) if isinstance(error, dict) else miss
            return self._scrubbed(replace(miss, request_id=request_id))
        if too_deep(wire, text):
            return NoReply(
                NoReplyCause.REJECTED, f"The response is nested over {MAX_DEPTH} deep.", request_id=request_id
            )
        wire["output"] = items_without(output, self._secrets)
        if wire.get("error"):
            wire["error"] = value_without(wire["error"], self._credentials())
        return ModelReply(wire, request_id)

    def _scrubbed(self, miss: NoReply) -> NoReply:
        return replace(miss, message=text_without(miss.message, self._credentials()))

    def _credentials(self) -> list[str]:
        """Read each time, since a client can renew its key."""
        return [*self._secrets, self._client.api_key, *sent_credentials()]


def _as_json(value: object) -> str:
    """Empty if the SDK's lenient parser let through something that JSON cannot hold."""
    try:
        return dumps(value)
    except (ValueError, RecursionError):
        return ""
