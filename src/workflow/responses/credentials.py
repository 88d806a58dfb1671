"""Takes credentials out of what a server sends back. An MCP server's error can quote them, and a model repeat it."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import httpx2
from openai import AsyncOpenAI

from workflow.core.text import MASK, Json, dumps

# Anything shorter is no credential, and would be found inside ordinary words.
_MIN_SECRET_CHARS = 6
# A shorter header value, such as a tenant's name or a media type, is likely to be a rightful part of an answer.
_MIN_TOKEN_CHARS = 20
# Changing these would break the item's replay.
_STRUCTURE = ("type", "id", "call_id", "approval_request_id", "server_label", "name", "status", "encrypted_content")
# What is about to run must run as it was asked for.
_CALLS = ("function_call", "mcp_approval_request")
_CREDENTIAL_HEADERS = ("authorization", "api-key")

# By asyncio task, since a provider may give each of many concurrent requests a token of its own.
_sent_headers: ContextVar[httpx2.Headers | None] = ContextVar("sent_headers", default=None)


def watched(client: AsyncOpenAI) -> AsyncOpenAI:
    """A copy that never retries, and whose credentials `sent_credentials` can tell.

    A token from a provider is known to its request alone, and the SDK strips it from the request in its errors.
    """
    copy = client.with_options(max_retries=0)
    prepare = copy._prepare_request

    async def note_headers(request: httpx2.Request) -> None:
        await prepare(request)
        _sent_headers.set(request.headers)

    copy._prepare_request = note_headers  # type: ignore[method-assign]
    return copy


def sent_credentials() -> list[str]:
    """Those of the latest request that the current asyncio task sent through a watched client."""
    headers = _sent_headers.get() or httpx2.Headers()
    return [headers.get(name, "").strip().rpartition(" ")[2] for name in _CREDENTIAL_HEADERS]


def text_without(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        if len(secret) >= _MIN_SECRET_CHARS:
            text = text.replace(dumps(secret)[1:-1], MASK).replace(secret, MASK)
    return text


def value_without(value: Any, secrets: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {name: value_without(child, secrets) for name, child in value.items()}
    if isinstance(value, list):
        return [value_without(child, secrets) for child in value]
    return text_without(value, secrets) if isinstance(value, str) else value


def items_without(items: list[Json], secrets: Sequence[str]) -> list[Json]:
    if not secrets:
        return items
    tokens = [secret for secret in secrets if len(secret) >= _MIN_TOKEN_CHARS]
    return [
        item if item.get("type") in _CALLS else _item_without(item, secrets if _is_from_mcp(item) else tokens)
        for item in items
    ]


def _is_from_mcp(item: Json) -> bool:
    return str(item.get("type")).startswith("mcp_")


def _item_without(item: Json, secrets: Sequence[str]) -> Json:
    return {name: value if name in _STRUCTURE else value_without(value, secrets) for name, value in item.items()}
