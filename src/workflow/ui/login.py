"""Keeps the page from the machine's other accounts, which can reach loopback but cannot read the log."""

import os
import secrets
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from workflow.common.errors import Command
from workflow.features.restores.witness import state_path

_COOKIE = "workflow_ui"
_COOKIE_SECONDS = 365 * 86400
# These hold only counts and the names of tools, as a worker's do.
_OPEN_PATHS = ("/metrics", "/healthz")
_REFUSAL = f"Open the address that `{Command('ui')}` printed. It holds a token, which this browser then remembers."


def account_token() -> str:
    """It is kept in the state folder, so that bookmarks and open pages outlast a restart."""
    path, token = state_path("ui-token"), secrets.token_urlsafe()
    with suppress(OSError, UnicodeError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="ascii") as file:
            if kept := file.read().strip():
                return kept
            file.write(token)
    return token


def behind_token(app: ASGIApp, token: str) -> ASGIApp:
    def is_right(given: str) -> bool:
        return secrets.compare_digest(given.encode(), token.encode())

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        answer: ASGIApp | Response = PlainTextResponse(_REFUSAL, 403)
        if is_right(request.query_params.get("token", "")):
            answer = RedirectResponse("/", 303)  # which takes the token out of the address bar
            answer.set_cookie(_COOKIE, token, _COOKIE_SECONDS, httponly=True)
        elif is_right(request.cookies.get(_COOKIE, "")) or scope["path"] in _OPEN_PATHS:
            answer = app
        await answer(scope, receive, send)

    return guarded
