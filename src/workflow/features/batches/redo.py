"""Asking the model again. A redo is a new task beside the row's first, which is told what the earlier ones did.

`loop/redo.py` has the rule that keeps it from doing any of that again.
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
from workflow.log.steps import changed
from workflow.loop.redo import REDO, account_of, redo_id
from workflow.runtime.submission import Submission
from workflow.store import tasks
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
    page = [RowTasks(row, []) for row in rows]
    growing = [each for each in page if each.row.problem is None]
    while store and growing:
        found = store.read(partial(tasks.read_rows, ids=[each.next_id for each in growing]))
        growing = [each for each in growing if each.next_id in found]
        for each in growing:
            each.tasks.append(found[each.next_id])
        # Nothing else is ever redone.
        growing = [each for each in growing if each.tasks[-1].status in (Status.COMPLETED, Status.CANCELLED)]
    return page


def as_redo(store: Store, agent: Agent, new: Submission, earlier: Sequence[TaskRow]) -> Submission:
    logs = store.read(partial(tasks.read_logs, rows=earlier))
    deployed = {tool.operation for tool in agent.tools.values()}
    has_children = any(tool.child for tool in agent.tools.values())
    account = account_of([(log.state(), log.steps) for log in logs], deployed, has_children=has_children)
    content = new.step.value() | {REDO: account}
    # The digests of the earlier tasks' operations can be compared only under their salt.
    salt = next((task.salt for task in earlier if task.salt), new.row.get("salt"))
    row = new.row | ({"salt": salt} if salt else {})
    return replace(new, row=row, step=changed(new.step, content=dumps(content), parsed=content, on_finished=None))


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
