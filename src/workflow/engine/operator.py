"""Reading the log and deciding on it. None of this runs user code, so it needs no app and no API key."""

from __future__ import annotations

import builtins
import getpass
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from workflow.audit.stats import Stats, read_stats
from workflow.core.codes import Decision, Status, Verdict
from workflow.core.errors import InputError, NotFound
from workflow.core.text import dumps, is_name, label, storable
from workflow.database.store import Store
from workflow.engine.auditing import Auditing
from workflow.loop.state import State
from workflow.loop.task import Task
from workflow.store import decisions
from workflow.store.decisions import Author
from workflow.store.tasks import Log, Selection, TaskRow, count_by_status, read_logs, read_rows, unknown_by_task

if TYPE_CHECKING:
    from workflow.definition.agent import Agent

_NO_RESULT: Any = object()


class Filters(TypedDict, total=False):
    status: str | Iterable[str] | None
    agent: str | None
    tenant: str | None
    code: str | None  # a failure's code, or the reason for a block or a wait
    older_than: float | timedelta | None  # seconds since the task was submitted
    newer_than: float | timedelta | None


class Operator(Auditing):
    """`with Operator(url) as operator:` opens an existing log. Engines have all of these methods too.

    With `masked`, sensitive values are hidden in every task returned, as they are on the command line.
    """

    def __init__(self, database: str | None = None, *, masked: bool = False) -> None:
        self._store, self._masked = Store(database), masked
        self._agents: Mapping[str, Agent] = {}

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def open(self) -> Store:
        """Check the database. The first use does this by itself."""
        self._store.open()
        return self._store

    def close(self) -> None:
        self._store.close()

    def get(self, id: str) -> Task:
        return self.get_many([id])[0]

    def get_many(self, ids: Sequence[str]) -> builtins.list[Task]:
        return self._tasks(self._rows([ids] if isinstance(ids, str) else ids))

    def list(
        self, *, limit: int | None = None, newest_first: bool = False, **filters: Unpack[Filters]
    ) -> builtins.list[Task]:
        if limit is not None and not (isinstance(limit, int) and limit >= 0):
            raise InputError(f"limit must be a whole number, zero or more, not {limit!r}.")
        return builtins.list(islice(self.each(newest_first=newest_first, **filters), limit))

    def each(self, *, newest_first: bool = False, **filters: Unpack[Filters]) -> Iterator[Task]:
        """Like `list`, in flat memory."""
        for page in self.open().pages(self._selection(filters), newest_first=newest_first):
            yield from self._tasks(page)

    def ids(self, **filters: Unpack[Filters]) -> builtins.list[str]:
        """The ids of the matching tasks, oldest first, for deciding in bulk."""
        return [row.id for page in self.open().pages(self._selection(filters)) for row in page]

    def counts(self, **filters: Unpack[Filters]) -> dict[Status, int]:
        selection = self._selection(filters)
        return self.open().read(lambda connection: count_by_status(connection, selection))

    def stats(self) -> Stats:
        """Queue depth, the oldest waiting task, blocked counts and live workers, for alerts."""
        store = self.open()
        return store.read(lambda connection: read_stats(connection, store.clock.now()))

    def unknown_operations(self) -> dict[str, builtins.list[str]]:
        """The ids of operations whose outcome nobody knows, by the task that attempted them, even if cancelled."""
        return self.open().read(unknown_by_task)

    def approve(self, id: str, *, call: str | None = None, by: str | None = None, reason: str | None = None) -> Task:
        """Let the call that the task is blocked on run. Naming the `call` guards against approving a later one."""
        return self._decide(id, Decision.APPROVE, call, by, reason)

    def deny(self, id: str, *, call: str | None = None, by: str | None = None, reason: str | None = None) -> Task:
        return self._decide(id, Decision.DENY, call, by, reason)

    def cancel(self, id: str, *, by: str | None = None, reason: str | None = None) -> Task:
        """Start nothing more. A side effect in flight is unknown until it reports back or is resolved."""
        return self._decide(id, Decision.CANCEL, None, by, reason)

    def retry(self, id: str, *, by: str | None = None, reason: str | None = None) -> Task:
        """Queue a failed or blocked task at its last good step, with every result kept and its limits renewed."""
        return self._decide(id, Decision.RETRY, None, by, reason)

    def resolve(
        self,
        operation_id: str,
        *,
        applied: Any = _NO_RESULT,
        not_applied: bool = False,
        failed: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> Task:
        """Settle an unknown outcome, and return the task whose attempt it was.

        `applied` is the result for the model. `not_applied` allows another attempt; `failed` tells the model instead.
        """
        chosen = {Verdict.APPLIED: applied is not _NO_RESULT, Verdict.NOT_APPLIED: not_applied, Verdict.FAILED: failed}
        verdicts = [verdict for verdict, given in chosen.items() if given]
        if len(verdicts) != 1:
            raise InputError("Say what happened with exactly one of: applied, not applied, failed.")
        result = _result(applied) if chosen[Verdict.APPLIED] else None
        name, author = label(operation_id) or "", self._author(by, reason)
        write = self.open().write(lambda connection: decisions.resolve(connection, name, verdicts[0], result, author))
        return self.get(write.result().task_id)

    def _decide(self, id: str, decision: Decision, call: str | None, by: str | None, reason: str | None) -> Task:
        self._rows([id])
        author = self._author(by, reason)
        self.open().write(lambda connection: decisions.decide_on_task(connection, id, decision, call, author)).result()
        return self.get(id)

    def _author(self, by: str | None, reason: str | None) -> Author:
        if by is None:
            with suppress(KeyError, OSError):  # a container's user may have no name
                by = getpass.getuser()
        if by is None or not is_name(by):
            raise InputError("A decision is logged with who made it. Give a name with --by, or by= in Python.")
        return Author(by, storable(reason) if reason else None, self.open().clock.now())

    def _selection(self, filters: Filters) -> Selection:
        if unknown := filters.keys() - Filters.__annotations__.keys():
            raise InputError(f"There is no filter {min(unknown)}. Use: {', '.join(Filters.__annotations__)}.")
        for name in ("agent", "tenant", "code"):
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
            code=label(filters.get("code")),
            created_before=since(filters.get("older_than")),
            created_after=since(filters.get("newer_than")),
        )

    def _rows(self, ids: Sequence[str]) -> builtins.list[TaskRow]:
        if not all(isinstance(id, str) for id in ids):
            raise InputError("A task's id is text. Give task.id, not the task.")
        found = self.open().read(lambda connection: read_rows(connection, [id for id in ids if is_name(id)]))
        if missing := [id for id in ids if id not in found]:
            raise NotFound(f"There is no task {missing[0]} in {self._store.database}. See: workflow list")
        return [found[id] for id in ids]

    def _logs(self, rows: Sequence[TaskRow], *, masked: bool = False) -> builtins.list[Log]:
        return self.open().read(lambda connection: read_logs(connection, rows, masked=masked))

    def _tasks(self, rows: Sequence[TaskRow]) -> builtins.list[Task]:
        return [self._task(log.state(), Status(log.row.status)) for log in self._logs(rows, masked=self._masked)]

    def _task(self, state: State, status: Status | None = None) -> Task:
        task, agent = Task.of(state, status), self._agents.get(state.agent)
        if task.answer is None or self._masked or agent is None or agent.format is None:
            return task
        try:
            return replace(task, answer=agent.format.load(dumps(task.answer)))
        except ValueError:
            return task  # the answer's type has changed since, and its JSON is all that can be given


def _result(applied: object) -> str:
    from workflow.ledger.results import result_json

    result, problem = result_json(applied)
    if problem:
        raise InputError(f"The result cannot be stored. {problem.strip().splitlines()[-1]}")
    return result
