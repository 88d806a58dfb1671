"""Reads tasks for the public faces: checks ids and filters, and builds `Task`s."""

import getpass
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, TypedDict

from workflow.common.codes import Status
from workflow.common.errors import InputError, NotFound, check_keywords
from workflow.common.text import is_name, label, storable
from workflow.database.connections import origin
from workflow.database.store import Store
from workflow.ledger.operation import Operation
from workflow.ledger.storage import read_operation
from workflow.loop.state import State
from workflow.loop.task import Task
from workflow.store.decisions import Author
from workflow.store.tasks import Log, Selection, TaskRow, pages, read_logs, read_rows
from workflow.store.where import Where, conditions_of

if TYPE_CHECKING:
    from workflow.definition.agent import Agent


class Filters(TypedDict, total=False):
    status: str | Iterable[str] | None
    agent: str | None
    tenant: str | None
    batch: str | None
    thread: str | None
    code: str | None  # a failure's code, or the reason for a block or a wait
    older_than: float | timedelta | None  # seconds since the task was submitted
    newer_than: float | timedelta | None
    where: Where | None  # such as {"context.user": "u1"}


class Records:
    def __init__(self, store: Store, agents: Mapping[str, "Agent"], *, masked: bool) -> None:
        """`agents` give answers their types."""
        self.store, self.agents, self.masked = store, agents, masked

    def open(self) -> Store:
        self.store.open()
        return self.store

    def rows(self, ids: Sequence[str]) -> list[TaskRow]:
        if not all(isinstance(id, str) for id in ids):
            raise InputError("A task's id is text. Give task.id, not the task.")
        found = self.open().read(lambda connection: read_rows(connection, [id for id in ids if is_name(id)]))
        if missing := [id for id in ids if id not in found]:
            raise NotFound(f"There is no task {missing[0]} in {self.store.database}. See: workflow list")
        return [found[id] for id in ids]

    def pages(self, filters: Filters, *, newest_first: bool = False) -> Iterator[list[TaskRow]]:
        return pages(self.open(), self.selection(filters), newest_first=newest_first)

    def logs(self, rows: Sequence[TaskRow], *, masked: bool = False) -> list[Log]:
        return self.open().read(lambda connection: read_logs(connection, rows, masked=masked))

    def operation(self, operation_id: str) -> Operation | None:
        return self.open().read(lambda connection: read_operation(connection, operation_id, self.store.clock.moment()))

    def tasks(self, rows: Sequence[TaskRow]) -> list[Task]:
        return [self.task(log.state(), Status(log.row.status)) for log in self.logs(rows, masked=self.masked)]

    def task(self, state: State, status: Status | None = None) -> Task:
        task, agent = Task.of(state, status), self.agents.get(state.agent)
        return task if self.masked or agent is None else agent.typed(task)

    def author(self, by: str | None, reason: str | None) -> Author:
        if by is None:
            with suppress(KeyError, OSError):  # a container's user may have no name
                by = getpass.getuser()
        if by is None or not is_name(by):
            raise InputError("A decision is logged with who made it. Give a name with --by, or by= in Python.")
        return Author(by, storable(reason) if reason else None, self.open().clock.moment(), origin(self.store.database))

    def selection(self, filters: Filters) -> Selection:
        check_keywords(filters, Filters, "filter")
        for name in ("agent", "tenant", "batch", "thread", "code"):
            # Dropping such a filter would choose every task.
            if (value := filters.get(name)) is not None and not (isinstance(value, str) and value.strip()):
                raise InputError(f"The filter {name} must be text that is not empty. Give a name, or leave it out.")
        for name in ("older_than", "newer_than"):
            if not isinstance(age := filters.get(name), int | float | timedelta | None):
                raise InputError(f"The filter {name} must be a number of seconds or a timedelta, not {age!r}.")
        status, agent, now = filters.get("status") or (), label(filters.get("agent")), self.open().clock.now()
        try:
            statuses = [Status(each) for each in ([status] if isinstance(status, str) else status)]
        except ValueError:
            raise InputError(f"There is no status {status}. Use: {', '.join(Status)}.") from None

        def since(age: float | timedelta | None) -> float | None:
            return None if age is None else now - (age.total_seconds() if isinstance(age, timedelta) else age)

        return Selection(
            statuses=statuses,
            agents=[agent] if agent else (),
            tenant=label(filters.get("tenant")),
            batch=label(filters.get("batch")),
            thread=label(filters.get("thread")),
            code=label(filters.get("code")),
            created_before=since(filters.get("older_than")),
            created_after=since(filters.get("newer_than")),
            where=() if filters.get("where") is None else conditions_of(filters.get("where")),
        )
