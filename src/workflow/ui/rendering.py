"""Turns a template into a response, with the headers that every answer of the desk has."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from workflow.audit.excerpts import EXCERPT_CHARS, PREVIEW_CHARS
from workflow.common.text import dollars, dumps
from workflow.ui import formats
from workflow.ui.commands import blanks_in
from workflow.ui.urls import Urls

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With no referrer at all, a browser would not say which origin a form comes from.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

_TEMPLATES = Environment(
    loader=PackageLoader("workflow.ui"),
    autoescape=True,
    finalize=formats.visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_FILTERS: list[Any] = [formats.spaced, formats.preview, formats.number, formats.duration, formats.moment, dumps]
_FILTERS += [
    formats.isolated,
    formats.brief,
    formats.raised,
    formats.named_values,
    formats.shortened,
    dollars,
    blanks_in,
]
_TEMPLATES.filters |= {each.__name__: each for each in _FILTERS}
_TEMPLATES.globals.update(PREVIEW=PREVIEW_CHARS, EXCERPT=EXCERPT_CHARS)


def render(request: Request, template: str, status: int, /, **values: object) -> Response:
    urls = Urls.of(request)
    page = _TEMPLATES.get_template(f"{template}.html")
    return HTMLResponse(
        page.render(values, url=urls, task_url=urls.task, operation_url=urls.operation), status, HEADERS
    )


def redirect(address: str) -> Response:
    return RedirectResponse(address, 303, HEADERS)
