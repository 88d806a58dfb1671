"""Who is asking, which tasks they are bound to, and what they may do. The host's three functions say."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import isawaitable, signature
from typing import Any, cast

from anyio import from_thread
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from workflow.common.errors import DefinitionError, InputError
from workflow.common.text import MAX_NAME_CHARS, is_name
from workflow.loop.task import Task
from workflow.store.query import EVERY_TASK, Filters, TaskQuery

logger = logging.getLogger("workflow")

User = Callable[[Request], str | Awaitable[str | None] | None]
May = Callable[[str, str, Task | None], bool | Awaitable[bool]]
Scope = Callable[[str], Filters | Mapping[str, Any] | Awaitable[Filters | Mapping[str, Any] | None] | None]

VIEW, EDIT = "view", "edit"
_PARAMETERS = {"user": ("request",), "may": ("user", "action", "task"), "scope": ("user",)}
_NO_TASKS = "No tasks are yours to see. Ask whoever runs this site for access."


@dataclass(frozen=True, slots=True)
class Viewer:
    """A known user. Its method is for a worker thread, since the host's function may block."""

    name: str
    scope: TaskQuery
    rule: May | None

    def may(self, action: str, task: Task | None) -> bool:
        return action == VIEW if self.rule is None else _ask("may", self.rule, self.name, action, task) is True


@dataclass(frozen=True, slots=True)
class Access:
    user: User
    may: May | None = None
    scope: Scope | None = None

    def __post_init__(self) -> None:
        if not callable(self.user):
            raise DefinitionError("The desk needs user=, a function from a request to the name of who is signed in.")
        for name, parameters in _PARAMETERS.items():
            if (function := getattr(self, name)) is None:
                continue
            if not callable(function):
                raise DefinitionError(f"The desk's {name}= must be a function, not {type(function).__name__}.")
            try:
                with suppress(ValueError):  # some built-in functions have no signature
                    signature(function, follow_wrapped=False).bind(*parameters)
            except TypeError as error:
                called = f"{name}({', '.join(parameters)})"
                raise DefinitionError(f"The desk's {name}= must be a function such as {called}: {error}.") from None

    async def viewer_of(self, request: Request, now: float) -> Viewer:
        """Raises HTTPException for whoever is to see nothing."""
        return await run_in_threadpool(self._viewer_of, request, now)

    def _viewer_of(self, request: Request, now: float) -> Viewer:
        name: object = _ask("user", self.user, request)
        if not name:
            raise HTTPException(403, "You are not signed in. Sign in, and open this page again.")
        if not (isinstance(name, str) and is_name(name) and name.strip()):
            raise DefinitionError(
                f"The desk's user= must give a name of 1 to {MAX_NAME_CHARS} characters, or None. "
                f"It gave neither, but a value of the type {type(name).__name__}."
            )
        filters: Any = _ask("scope", self.scope, name) if self.scope else {}
        if not isinstance(filters, Mapping | None):
            raise DefinitionError('The desk\'s scope= must give filters, such as {"tenant": "acme"}, or None.')
        # A query leaves out a filter that has no value, and would then choose every task.
        if filters is None or any(value is None or value == "" for value in filters.values()):
            raise HTTPException(403, _NO_TASKS)
        try:
            query = replace(TaskQuery.of(cast(Filters, filters), now), with_pruned=True) if filters else EVERY_TASK
        except InputError as error:
            raise DefinitionError("The desk's scope= gave a filter that cannot be used.", *error.parts) from None
        if "status" in filters and not query.statuses:
            raise HTTPException(403, _NO_TASKS)
        return Viewer(name, query, self.may)


def _ask(name: str, function: Callable[..., object], *arguments: object) -> object:
    """What one of the host's functions gives. Raises HTTPException, so that no page takes its error for the log's."""

    async def awaited(pending: Awaitable[object]) -> object:
        return await pending

    try:
        given = function(*arguments)
        return from_thread.run(awaited, given) if isawaitable(given) else given
    except HTTPException:
        raise
    except Exception as error:
        logger.exception("The desk's %s= raised an exception.", name)
        # Its message may hold anything, such as a value of a task that is hidden.
        raise HTTPException(
            500,
            f"The desk's {name}= raised {type(error).__name__}. "
            "Tell whoever runs this site, who will find the traceback in the web server's log.",
        ) from error


def refuse_other_origins(request: Request) -> None:
    """Raises HTTPException if a browser sent this from another site's page. No page can set either header."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    # Browsers send the first only over HTTPS and to loopback. What sends neither is no browser.
    if site is not None:
        is_own = site == "same-origin"
    else:
        is_own = origin is None or origin.partition("://")[2] == request.headers.get("host")
    if not is_own:
        raise HTTPException(403, "This form was sent from another site, so nothing was changed. Use the desk's own.")
