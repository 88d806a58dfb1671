"""The client of an agent that was given none. No refusal here quotes a setting, since it may hold a password."""

import os
from contextlib import suppress
from urllib.request import getproxies, proxy_bypass

import httpx2
import openai

from workflow.common.errors import InputError
from workflow.responses.transport import DirectClient, KeptAliveTransport

_OPENAI_URL = "https://api.openai.com/v1"


def default_client() -> openai.AsyncOpenAI:
    """aiohttp halves the CPU of a request, and its cost does not grow with open connections."""
    key = _header("OPENAI_API_KEY")
    if not key:
        raise InputError("OPENAI_API_KEY is not set. Set it (to any text for a local server), or give Agent(client=).")
    # An empty one is refused: what was meant for a local server must not go to OpenAI.
    url = web_address(os.environ.get("OPENAI_BASE_URL", _OPENAI_URL).strip(), "OPENAI_BASE_URL")
    return openai.AsyncOpenAI(
        api_key=key,
        organization=_header("OPENAI_ORG_ID"),
        project=_header("OPENAI_PROJECT_ID"),
        base_url=url.copy_with(userinfo=b""),  # aiohttp takes a login only as a header
        http_client=_transport(url),
    )


def web_address(given: str | httpx2.URL, setting: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL(given)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise InputError(f"{setting} is not a web address. Give one such as http://localhost:8080/v1, with no quotes.")


def _header(variable: str) -> str | None:
    if (value := os.environ.get(variable)) is None:
        return None
    if not ((value := value.strip()).isascii() and value.isprintable()):
        raise InputError(f"{variable} holds a character that cannot be sent, such as a curly quote. Copy it again.")
    return value


def _transport(url: httpx2.URL) -> httpx2.AsyncClient:
    proxies = {} if proxy_bypass(url.netloc.decode()) else getproxies()
    given = proxies.get(url.scheme, proxies.get("all"))
    proxy = _http_proxy(given) if given else None
    try:
        transport = KeptAliveTransport(proxy)
    except OSError:
        raise InputError("SSL_CERT_FILE names no readable file of certificates. Correct it or unset it.") from None
    login = (url.username, url.password) if url.userinfo else None
    return openai.DefaultAsyncHttpxClient(transport=transport, auth=login) if login else DirectClient(transport)


def _http_proxy(given: str) -> str:
    """aiohttp would speak HTTP to a SOCKS proxy."""
    with suppress(InputError):
        return str(web_address(given if "://" in given else f"http://{given}", "The proxy"))
    raise InputError("HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not an HTTP proxy. Give http://HOST:PORT, or unset it.")
