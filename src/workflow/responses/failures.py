"""Sorts the ways in which a request fails by what should happen next."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
import httpx2
import openai

from workflow.core.codes import NoReplyCause
from workflow.responses.replies import TRANSIENT_API_CODES, NoReply, field_of

# Every task would meet these, and only a person can mend them.
_ACCOUNT_CODES = (
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "invalid_api_key",
    "model_not_found",
)
# The API gives these no code.
_DIVERGED_WORDS = ("No tool output found", "No tool call found", "Conversation with id", "Duplicate item found")
_BEFORE_SENDING = (
    httpx2.ConnectError,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
)
# A longer wait is an outage in all but name.
MAX_RETRY_AFTER_SECONDS = 600.0


def classify(error: Exception) -> NoReply:
    if isinstance(error, openai.APIStatusError):
        return _refused(error)
    if isinstance(error, openai.APIConnectionError):
        # The cause's own text can quote a header, and so a key.
        cause = error.__cause__
        if cause and isinstance(cause.__cause__, aiohttp.ClientError):
            cause = cause.__cause__  # the SDK reports every broken aiohttp connection as a ConnectTimeout
        message = f"No response from {error.request.url.host}: {type(cause or error).__name__}."
        return NoReply(NoReplyCause.TRANSIENT, message, may_have_run=not isinstance(cause, _BEFORE_SENDING))
    if isinstance(error, openai.APIError):
        return stream_error(error.body if isinstance(error.body, dict) else {"message": error.message})
    return NoReply(NoReplyCause.TRANSIENT, f"The reply could not be read: {type(error).__name__}.")


def stream_error(body: Mapping[str, Any]) -> NoReply:
    """An error that came after the HTTP 200."""
    code, message = _code(body), str(body.get("message") or "The server reported an error.")
    if code in _ACCOUNT_CODES:
        cause = NoReplyCause.UNAVAILABLE
    elif code == "rate_limit_exceeded":
        cause = NoReplyCause.THROTTLED
    elif code == "previous_response_not_found":
        cause = NoReplyCause.DIVERGED
    else:
        cause = NoReplyCause.TRANSIENT if code is None or code in TRANSIENT_API_CODES else NoReplyCause.REJECTED
    return NoReply(cause, message, code)


def _code(body: object) -> str | None:
    code = field_of(body, "code")
    if field_of(body, "type") == "insufficient_quota" and code not in _ACCOUNT_CODES:
        return "insufficient_quota"
    return None if code is None else str(code)


def _refused(error: openai.APIStatusError) -> NoReply:
    status, code = error.status_code, _code(error.body)
    # Some compatible servers give the error as a bare string. A proxy's web page is no message.
    bare = isinstance(error.body, str) and "json" in error.response.headers.get("content-type", "")
    told = error.body if bare else field_of(error.body, "message")
    advice = None if told else _misdirected(error.request, status)
    if not (told or advice) and isinstance(detail := field_of(error.body, "detail"), str):
        told = detail  # the form of servers built on FastAPI
    message = str(told or f"The server answered HTTP {status}. {advice or ''}".strip())
    wait = _retry_after(error.response.headers)
    may_have_run = status in (408, 409) or status >= 500
    if status == 401 or advice or code in _ACCOUNT_CODES:
        cause, wait = NoReplyCause.UNAVAILABLE, None
    elif status == 429:
        cause = NoReplyCause.REJECTED if "request too large" in message.lower() else NoReplyCause.THROTTLED
    elif may_have_run or code == "conversation_locked":
        cause = NoReplyCause.TRANSIENT
    elif code == "previous_response_not_found" or message.startswith(_DIVERGED_WORDS):
        cause = NoReplyCause.DIVERGED
    else:
        cause = NoReplyCause.REJECTED
    if wait and wait > MAX_RETRY_AFTER_SECONDS and cause in (NoReplyCause.THROTTLED, NoReplyCause.TRANSIENT):
        cause, message, wait = (
            NoReplyCause.UNAVAILABLE,
            f"{message} The server asks for a wait of {wait:.0f} s.",
            None,
        )
    # A hosted tool's output can break a limit on tokens in mid-request, when that tool has already run.
    over_tokens = code == "context_length_exceeded" or (status == 429 and "token" in message.lower())
    return NoReply(cause, message, code, status, error.request_id, wait, may_have_run or over_tokens)


def _misdirected(request: httpx2.Request, status: int) -> str | None:
    """Advice, if the request never reached a Responses API. Every task would meet the same."""
    if status in (404, 405) and request.url.path.endswith("/responses"):
        return f"It has no Responses API at {request.url.path}. Check the base URL, which usually ends in /v1."
    return "The proxy wants a login. Put it in the proxy's URL." if status == 407 else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    seconds = math.nan
    with suppress(KeyError, ValueError, OverflowError):
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif headers["retry-after"][:1].isalpha():
            seconds = parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
        else:
            seconds = float(headers["retry-after"])
    return seconds if 0 < seconds < math.inf else None
