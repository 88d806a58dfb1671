"""Asking the model again. A redo is a new task beside the row's first, which is told what the earlier ones did.

`features/inherited/operations.py` has the rule that keeps it from doing any of that again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from workflow.common.codes import Status
from workflow.common.text import Json, dumps, loads
from workflow.database.store import Store
from workflow.definition.agent import Agent
from workflow.features.batches import stored_files
from workflow.features.batches.rows import Row
from workflow.features.inherited.operations import account_of
from workflow.log.steps import REDO
from workflow.store import tasks
from workflow.store.new_tasks import NewTask
from workflow.store.tasks import TaskRow

# These say how a response travels, and not what the model is asked.
_TRANSPORT = ("store", "stream", "background", "include")


@dataclass(frozen=True, slots=True)
class RowTasks:
    """A row, and its tasks in the log: the first, and then each redo."""

    row: Row
    tasks: list[TaskRow]

    @property
    def newest(self) -> TaskRow | None:
        """Cancelling a redo takes it back."""
        standing = [task for task in self.tasks if task.status != Status.CANCELLED]
        return standing[-1] if standing else self.tasks[0] if self.tasks else None

    @property
    def is_due(self) -> bool:
        """Whether a run can do anything for it without a person."""
        return (task := self.newest) is None or not (task.is_over or task.status == Status.BLOCKED)

    @property
    def next_id(self) -> str:
        return redo_id(self.row.id, len(self.tasks))


def with_tasks(store: Store | None, rows: Sequence[Row]) -> list[RowTasks]:
    ids = [row.id for row in rows if row.problem is None]
    firsts = store.read(partial(tasks.read_rows, ids=ids)) if store and ids else {}
    found = {id: [first] for id, first in firsts.items()}
    # Nothing else is ever redone.
    if store and (
        ended := [id for id, first in firsts.items() if first.status in (Status.COMPLETED, Status.CANCELLED)]
    ):
        for redo in store.read(partial(tasks.redos_of, ids=ended)):
            found[redo.redo_of or ""].append(redo)
    return [RowTasks(row, found.get(row.id, []) if row.problem is None else []) for row in rows]


def as_redo(store: Store, agent: Agent, new: NewTask, earlier: Sequence[TaskRow]) -> NewTask:
    logs = store.read(partial(tasks.read_logs, rows=earlier))
    deployed = {tool.operation for tool in agent.tools.values()}
    has_children = any(tool.child for tool in agent.tools.values())
    account = account_of([(log.state(), log.steps) for log in logs], deployed, has_children=has_children)
    # The digests of the earlier tasks' operations can be compared only under their salt.
    new = replace(new, salt=next((task.salt for task in earlier if task.salt), new.salt))
    return new.with_content(REDO, account).with_step(redo_of=earlier[0].id, on_finished=None)


class AgentChanges:
    """Tells which answers came from another model, or from other instructions, tools or options than today's."""

    def __init__(self, store: Store, agent: Agent) -> None:
        self._store, self._today = store, _as_asked(loads(dumps(agent.stored_fields())))
        self._differs: dict[str, bool] = {}

    def among(self, ids: Sequence[str]) -> set[str]:
        used = self._store.read(partial(stored_files.definitions_used, ids=ids)) if ids else ()
        return {task_id for task_id, definition in used if self._is_other(definition)}

    def _is_other(self, definition: str) -> bool:
        if definition not in self._differs:
            stored = self._store.read(partial(tasks.read_definition, digest=definition))
            self._differs[definition] = _as_asked(stored) != self._today
        return self._differs[definition]


def _as_asked(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name not in _TRANSPORT}


def redo_id(row_id: str, number: int) -> str:
    """The id of a row's task. Number 0 is its first."""
    return f"{row_id}.redo-{number}" if number else row_id
