"""Serves the page on loopback alone, and only to a browser that has the account's token.

The machine's other accounts can reach loopback, though they cannot read the log.
"""

import os
import secrets
import socket
from contextlib import suppress

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from workflow.common.errors import Command, InputError
from workflow.features.restores.witness import state_path

_SHUTDOWN_SECONDS = 2
_COOKIE = "workflow_ui"
_COOKIE_SECONDS = 365 * 86400
# These hold only counts and the names of tools, as a worker's do.
_OPEN_PATHS = ("/metrics", "/healthz")
_REFUSAL = f"Open the address that `{Command('ui')}` printed. It holds a token, which this browser then remembers."


def listen(port: int) -> socket.socket:
    """A socket on loopback. It is bound before its address is printed, so that the address works at once."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(
            f"Cannot use port {port}: {cause}. Choose another with --port, or any with --port 0."
        ) from None


def serve(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app, log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    uvicorn.Server(config).run([listener])


def account_token() -> str:
    """This account's token. It is kept in the state folder, so that bookmarks and open pages outlast a restart."""
    path, token = state_path("ui-token"), secrets.token_urlsafe()
    with suppress(OSError, UnicodeError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="ascii") as file:
            if kept := file.read().strip():
                return kept
            file.write(token)
    return token


def on_this_machine(app: ASGIApp) -> ASGIApp:
    """Another site can point a name of its own at 127.0.0.1, but the browser then sends that name."""
    return TrustedHostMiddleware(app, allowed_hosts=["127.0.0.1", "localhost"])


def behind_token(app: ASGIApp, token: str, *, lasts: bool = True) -> ASGIApp:
    """The application, for requests that have the token in their address or in a cookie.

    Unless the token `lasts`, its cookie has a name of its own and goes when the browser closes.
    """
    cookie = _COOKIE if lasts else f"{_COOKIE}_{secrets.token_hex(4)}"

    def is_right(given: str) -> bool:
        return secrets.compare_digest(given.encode(), token.encode())

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        answer: ASGIApp | Response = PlainTextResponse(_REFUSAL, 403)
        if is_right(request.query_params.get("token", "")):
            answer = RedirectResponse("/", 303)  # which takes the token out of the address bar
            answer.set_cookie(cookie, token, _COOKIE_SECONDS if lasts else None, httponly=True)
        elif is_right(request.cookies.get(cookie, "")) or scope["path"] in _OPEN_PATHS:
            answer = app
        await answer(scope, receive, send)

    return guarded
