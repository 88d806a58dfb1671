"""What keeps an undo and a replay of the same operation apart, and which operation a key has now.

A replay is stored only if its operation is still at the version that was read, and each start of an undo raises that
version. So either the undo finds that another task was given the result, or that task finds the undo.
"""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection, bindparam, select, text

from workflow.common.clock import Moment
from workflow.common.codes import Role, Status
from workflow.common.text import dumps, loads
from workflow.database.store import Store
from workflow.database.tables import operations, undo_tools
from workflow.definition.agent import Agent
from workflow.features.undo.rules import IsGivenUp, IsShared, LatestGeneration, MarkTarget
from workflow.ledger.identity import generation_id
from workflow.ledger.operation import SUCCEEDED, Operation, Undo, must, transition
from workflow.ledger.storage import Stale, latest_generation, read_operation
from workflow.loop.actions import Write
from workflow.runtime.claimed import ClaimedTask
from workflow.store.commit import Append, Commit, CommitPart, Stage, Unchanged
from workflow.store.tasks import descendants

# The event, among those of an operation's own task, that stands for a replay whose steps were pruned.
PRUNE_COPY = "prune_copy"

# A task gives up what it made or was given once an undo is asked for, of itself or of a task above it.
# With a join in place of the `IN`, SQLite may read every task.
_HAS_GIVEN_UP = """EXISTS (
    WITH RECURSIVE line(id) AS (
        SELECT {task}
        UNION ALL SELECT t.caller_id FROM workflow_tasks t JOIN line ON t.id = line.id WHERE t.role = 'child'
    )
    SELECT 1 FROM workflow_tasks u
    WHERE u.caller_id IN (SELECT id FROM line) AND u.role = 'undo' AND u.status <> 'cancelled'
)"""
# The operations that were given to a task, `p.task_id`, which still counts on them. It does until it gives them up or,
# if it is a redo of their maker's row, until it has finished.
_GIVEN_AND_COUNTED_ON = f"""
    SELECT p.operation_id FROM workflow_steps p JOIN workflow_steps o ON o.task_id = p.task_id AND o.seq > p.seq
        JOIN workflow_operations given ON given.id = p.operation_id
    WHERE p.kind = 'tool_planned' AND p.task_id <> given.task_id
        AND o.operation_id = p.operation_id AND o.kind = 'function_call_output' AND o.status = 'replayed'
        AND NOT {_HAS_GIVEN_UP.format(task="p.task_id")}
        AND NOT EXISTS (
            SELECT 1 FROM workflow_tasks t, workflow_tasks maker WHERE t.id = p.task_id AND maker.id = given.task_id
                AND t.redo_of = COALESCE(maker.redo_of, maker.id) AND t.finished_at IS NOT NULL)
"""
_GIVEN_TO_TASKS = text(f"{_GIVEN_AND_COUNTED_ON} AND p.task_id IN :ids").bindparams(bindparam("ids", expanding=True))
_STILL_IN_USE = text(f"""
    SELECT 1 FROM ({_GIVEN_AND_COUNTED_ON} AND p.operation_id = :id) replays
    UNION ALL SELECT 1 FROM workflow_events WHERE operation_id = :id AND action = '{PRUNE_COPY}'
    UNION ALL SELECT 1 FROM workflow_tasks o WHERE o.id = :owner AND NOT {_HAS_GIVEN_UP.format(task="o.id")}
    LIMIT 1
""")


_IS_GIVEN_UP = text(f"SELECT 1 FROM workflow_tasks c WHERE c.id = :id AND {_HAS_GIVEN_UP.format(task='c.id')}")
_PUT_UNDO = text("""
    INSERT INTO workflow_undo_tools (agent, tool, undo, parameters) VALUES (:agent, :tool, :undo, :parameters)
    ON CONFLICT (agent, tool) DO UPDATE SET undo = excluded.undo, parameters = excluded.parameters
""")


def is_shared(connection: Connection, operation_id: str, owner: str) -> bool:
    """Whether a task that made it or was given it still counts on it. A finished redo of the same row does not."""
    return connection.scalar(_STILL_IN_USE, {"id": operation_id, "owner": owner}) is not None


def replays_counted_on(connection: Connection, task_ids: Sequence[str]) -> set[str]:
    """The ids of other tasks' operations that these tasks were given, and still count on."""
    return set(connection.scalars(_GIVEN_TO_TASKS, {"ids": task_ids}))


def answer_is_shared(connection: Connection, question: IsShared, now: Moment) -> bool:
    return is_shared(connection, question.operation_id, question.owner)


def answer_is_given_up(connection: Connection, question: IsGivenUp, now: Moment) -> bool:
    return bool(
        connection.scalar(_IS_GIVEN_UP, {"id": question.task_id}) or undone_within(connection, question.task_id)
    )


def answer_latest_generation(connection: Connection, question: LatestGeneration, now: Moment) -> int:
    return latest_generation(connection, question.first_id, unless_failed=question.unless_failed)


@dataclass(frozen=True, slots=True)
class UndoMark(CommitPart):
    """The next version of an operation whose undo starts in this commit. An `Unchanged` guards the one before."""

    marked: Operation
    unless_shared: bool

    stage = Stage.MARK_OPERATIONS

    @classmethod
    def store(cls, commit: Commit, parts: Sequence[tuple[Append, Self]]) -> None:
        for append, part in parts:
            marked, relying = part.marked, commit.parts[Unchanged]
            has_rival = any(each.operation.id == marked.id and other is not append for other, each in relying)
            if has_rival or (part.unless_shared and is_shared(commit.connection, marked.id, marked.task_id)):
                raise Stale
            # Only these two, since an erasure or a new mask may have changed what is shown, and not the version.
            row = operations.update().where(operations.c.id == marked.id)
            commit.connection.execute(row.values(version=marked.version, undo_id=marked.undo_id))


async def mark_target(task: ClaimedTask, action: MarkTarget) -> AsyncIterator[Write]:
    call = action.call
    if (target := task.observed.operations.pop((call.plan and call.plan.undoes) or "")) is None:
        raise RuntimeError(f"Call {call.call_id} has nothing to undo")
    marked = must(transition(target, Undo(call.operation_id or ""), task.moment()))
    yield Write((), parts=[Unchanged(target), UndoMark(marked, bool(call.step.undoes))])


def is_undone(connection: Connection, operation: Operation, now: Moment) -> bool:
    undo = read_operation(connection, operation.undo_id, now) if operation.undo_id else None
    return undo is not None and undo.status is SUCCEEDED


class UndoTool(NamedTuple):
    """As much of a tool's undo as it takes to make a call of it."""

    name: str
    parameters: Sequence[str]

    def arguments_from(self, undone: Mapping[str, Any]) -> dict[str, Any]:
        """Its share of the arguments of the call that it undoes."""
        return {name: value for name, value in undone.items() if name in self.parameters}


def undos_of(agent: Agent) -> dict[tuple[str, str], UndoTool]:
    """Today's undos, by the agent's name and that of the operations that they undo."""
    with_undo = [(tool.operation, tool.undo) for tool in agent.tools.values() if tool.undo]
    return {(agent.name, name): UndoTool(undo.name, list(undo.parameter_names)) for name, undo in with_undo}


def read_undos(connection: Connection, agents: Collection[str]) -> dict[tuple[str, str], UndoTool]:
    """As `undos_of`, for the code with which each agent was last started, in any process."""
    rows = connection.execute(select(undo_tools).where(undo_tools.c.agent.in_(agents))).all()
    return {(row.agent, row.tool): UndoTool(row.undo, loads(row.parameters)) for row in rows}


async def register_undos(store: Store, agent: Agent) -> None:
    """Store the agent's undos, so that a worker with older code does not take a tool to have none."""
    today = undos_of(agent)

    def replace_rows(connection: Connection) -> None:
        connection.execute(undo_tools.delete().where(undo_tools.c.agent == agent.name))
        for (name, tool), undo in sorted(today.items()):
            connection.execute(
                _PUT_UNDO, {"agent": name, "tool": tool, "undo": undo.name, "parameters": dumps(undo.parameters)}
            )

    if await store.read_async(partial(read_undos, agents=[agent.name])) != today:
        await store.write_async(replace_rows)


def present_operation(connection: Connection, first_id: str, now: Moment) -> Operation | None:
    """The operation that a call with this key would meet. None if its next attempt would be a new operation's first."""
    latest = read_operation(connection, generation_id(first_id, latest_generation(connection, first_id)), now)
    return None if latest and is_undone(connection, latest, now) else latest


def undone_within(connection: Connection, task_id: str) -> str | None:
    """The id of this task or of one that it counts on, if an undo was asked for that.

    A child that failed may have undone itself, but its parent was never told that it had succeeded.
    """
    below = descendants(connection, [task_id])
    believed = {task_id, *(each.id for each in below if each.role == Role.CHILD and each.status == Status.COMPLETED)}
    return next((each.caller_id for each in below if each.role == Role.UNDO and each.caller_id in believed), None)
