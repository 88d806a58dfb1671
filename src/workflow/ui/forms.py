"""Reads what a browser has posted."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request

from workflow.common.errors import InputError

Typed = Mapping[str, str]

# Above the largest form for an edit, at twelve bytes for each character.
MAX_FORM_BYTES = 2_000_000
MAX_REASON_CHARS = 2000


async def read_form(request: Request) -> Typed:
    """The form's fields, with line breaks as a page has them. Raises HTTPException or InputError."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM_BYTES:
            raise HTTPException(413, f"The form is over {MAX_FORM_BYTES:,} bytes. Shorten what you typed.")
    try:
        fields = parse_qsl(body.decode(), keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise InputError("The form is not in UTF-8. Send it from the desk's own page.") from None
    return {name: value.replace("\r\n", "\n") for name, value in fields}


def reason_in(typed: Typed) -> str | None:
    if len(reason := typed.get("reason", "").strip()) > MAX_REASON_CHARS:
        raise InputError(f"The reason is over {MAX_REASON_CHARS:,} characters. Shorten it.")
    return reason or None
