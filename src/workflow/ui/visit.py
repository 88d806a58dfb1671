"""`Visit`, which a page is given: one request, its viewer, and one snapshot of the log."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from workflow.common.errors import DatabaseError, InputError, NotFound
from workflow.common.paging import in_pages
from workflow.common.text import MAX_NAME_CHARS, is_name
from workflow.database import urls
from workflow.database.outages import silence_limited
from workflow.database.snapshots import snapshot
from workflow.database.store import Store
from workflow.features.restores.evidence import Continuity, continuity_of, read_identity
from workflow.loop.task import Task
from workflow.store.query import EVERY_TASK, Filters, TaskQuery
from workflow.store.tasks import Log, TaskRow, matching, read_own_logs, tasks_despite_damage
from workflow.ui.access import VIEW, Viewer
from workflow.ui.commands import Commands
from workflow.ui.rendering import render
from workflow.ui.urls import Urls

if TYPE_CHECKING:
    from sqlalchemy import Connection

T = TypeVar("T")

# The most tasks that `may` is asked about to fill one page of a list.
MAX_ASKED = 1000
# The browser gives up on an update after this long.
_SILENCE_SECONDS = 30.0
_MAX_DIGITS = 9


@dataclass(frozen=True, slots=True)
class Asking:
    """A request from a known user, for which the log has not been read yet."""

    request: Request
    viewer: Viewer
    store: Store
    app: str | None  # for the commands that need one

    @contextmanager
    def visit(self) -> "Iterator[Visit]":
        """It avoids the store's readers, which would wait minutes for a lost database in place of saying so."""
        database = self.store.database
        if self.store.is_open and database.path and not database.path.exists():  # connecting would make an empty one
            raise DatabaseError(f"The file {database.path} is gone. Put it back.")
        self.store.open()
        with silence_limited(_SILENCE_SECONDS), database.plain_errors(), snapshot(database.page_engine) as connection:
            yield Visit(self, connection)


@dataclass(frozen=True, slots=True)
class Seen(Generic[T]):
    """The first of some candidates that the viewer may see."""

    items: list[T]
    passed: int  # the candidates before the first that is left for the next page
    has_more: bool


class Visit:
    """A page bounds each query by `scope`, and shows a task only if `seen` or `log` allows it."""

    def __init__(self, asking: Asking, connection: "Connection") -> None:
        self.request, self.viewer, self.store, self.connection = asking.request, asking.viewer, asking.store, connection
        self.scope, self.now, self.urls = self.viewer.scope, self.store.clock.moment(), Urls.of(self.request)
        self.is_scoped = self.scope != EVERY_TASK
        self.may_hide_tasks = self.is_scoped or self.viewer.rule is not None
        # Where the log lives is no business of one tenant's staff.
        db_option = () if self.is_scoped else ("--db", urls.for_commands(self.store.database.url))
        self.commands = Commands(db_option, asking.app)
        self._rows: dict[str, TaskRow | None] = {}  # None for a task that is not seen
        self._loaded: dict[str, tuple[Log, Task]] = {}

    @cached_property
    def continuity(self) -> Continuity:
        return continuity_of(self.store)

    @cached_property
    def epoch(self) -> int:
        """It changes with each recovery from a restore."""
        return read_identity(self.connection).epoch

    def require_all(self) -> None:
        """Raises HTTPException unless the viewer may open a page that spans tasks."""
        if not self.viewer.may(VIEW, None):
            raise HTTPException(403, "You may not see this page. Ask whoever runs this site for access.")

    def seen(self, ids: Iterable[str | None]) -> dict[str, TaskRow]:
        """The rows, by id, of those of the tasks that exist, are in scope, and that `may` lets the viewer see."""
        wanted = [id for id in dict.fromkeys(ids) if id]
        rows = matching(self.connection, new := [id for id in wanted if id not in self._rows], self.scope)
        if self.viewer.rule:
            self.load(rows)
            rows = [row for row in rows if self.viewer.may(VIEW, self._loaded[row.id][1])]
        self._rows |= dict.fromkeys(new) | {row.id: row for row in rows}
        return {id: row for id in wanted if (row := self._rows[id])}

    def first_seen(
        self,
        candidates: Sequence[T],
        task_of: Callable[[T], str],
        size: int,
        shown: Callable[[Iterable[str]], Collection[str]] | None = None,
    ) -> Seen[T]:
        """One page of a list. Select `asked_for(size)` candidates, or `MAX_ASKED` if `shown` replaces `seen`."""
        found: list[T] = []
        for page in in_pages(enumerate(candidates), size + 1):
            seen = (shown or self.seen)(task_of(each) for _, each in page)
            for place, each in page:
                if task_of(each) in seen:
                    if len(found) == size:
                        return Seen(found, place, has_more=True)
                    found.append(each)
        return Seen(found, len(candidates), has_more=len(candidates) >= MAX_ASKED)

    def asked_for(self, size: int) -> int:
        return MAX_ASKED if self.viewer.rule else size + 1

    def row(self, id: str) -> TaskRow:
        """Raises NotFound, in the same words for a task that the viewer may not see as for one that does not exist."""
        if not (row := self.seen([id]).get(id)):
            raise NotFound(f"There is no task {id} for you to see. Search for a part of its id, or for any other id.")
        return row

    def log(self, id: str) -> tuple[Log, Task]:
        """A task that the viewer may see. Neither its log nor the `Task` is masked. Raises NotFound."""
        self.load([self.row(id)])
        return self._loaded[id]

    def load(self, rows: Iterable[TaskRow]) -> None:
        """Read several tasks at once, for `log` and `may`. The tasks that they follow up are not read."""
        logs = read_own_logs(self.connection, [row for row in rows if row.id not in self._loaded])
        tasks = tasks_despite_damage(self.connection, logs)
        self._loaded |= {task.id: (log, task) for log, task in zip(logs, tasks, strict=True)}

    def may(self, action: str, id: str) -> bool:
        """Whether the viewer may see this task, and make this decision on it."""
        return bool(self.viewer.rule and self.seen([id])) and self.viewer.may(action, self.log(id)[1])

    def filters(self, *keys: str) -> tuple[dict[str, str | None], TaskQuery]:
        """Those parameters of the request, and the tasks in scope that match them."""
        chosen = {key: self.name(key) for key in keys}
        return chosen, replace(TaskQuery.of(cast(Filters, chosen), self.now.at), within=self.scope)

    def name(self, key: str) -> str | None:
        """A parameter of the request, if it was given. One that cannot be used is refused by name."""
        # The host's own prefix may have parameters too, of any name.
        in_path = self.request.path_params.get("desk_id") if key == "id" else None
        value: str | None = in_path or self.request.query_params.get(key) or None
        if value is not None and not is_name(value):
            raise InputError(
                f"The value of {key} is over {MAX_NAME_CHARS} characters or holds a NUL. No id is like that."
            )
        return value

    def required(self, key: str) -> str:
        if (value := self.name(key)) is None:
            raise InputError(f"This address needs a value for {key}. Start from the overview.")
        return value

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        value = self.name(key)
        if value is not None and value not in choices:
            raise InputError(f"There is no {key} {value}. Use: {', '.join(choices)}.")
        return value

    def number(self, key: str, least: int = 1) -> int:
        """A parameter that numbers a page, a step or the like. Without it, `least`."""
        value = self.name(key) or str(least)
        if not (value.isdecimal() and len(value) <= _MAX_DIGITS and int(value) >= least):
            raise InputError(
                f"The value of {key} must be a whole number from {least} to {10**_MAX_DIGITS - 1:,}, not {value}."
            )
        return int(value)

    def render(self, template: str, status: int = 200, /, **values: object) -> Response:
        return render(self.request, template, status, visit=self, now=self.now.at, commands=self.commands, **values)
