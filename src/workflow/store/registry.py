"""What each agent was last run with: its definition, and how its tools name their operations.

Operations belong to no agent, so a name means one tool in the whole log. A tool that is gone stays on record, so that
removing it in one deploy and adding it under another name in the next is seen as well.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection, Row, Select, bindparam, func, select, text

from workflow.common.errors import DefinitionError
from workflow.database.tables import events, keyed_tools, operations, salts, steps, tasks
from workflow.ledger.identity import WITHIN_A_TASK, Keying
from workflow.store.commit import Append, Commit, CommitPart, Stage
from workflow.store.decisions import Author
from workflow.store.first_calls import AS_RUN

ACCEPT = "accept"
_LATEST_TASKS = 1000

_ACCEPTED_AT = text("SELECT accepted_at FROM workflow_keyed_tools WHERE agent = :agent AND tool = :tool")
_ADD_DEFINITION = text("INSERT INTO workflow_definitions (hash, body) VALUES (:hash, :body) ON CONFLICT DO NOTHING")
_PUT_KEYING = text("""
    INSERT INTO workflow_keyed_tools (agent, tool, signature, shape, source, accepted_at)
    VALUES (:agent, :tool, :signature, :shape, :source, :accepted_at)
    ON CONFLICT (agent, tool) DO UPDATE SET signature = excluded.signature, shape = excluded.shape,
        source = excluded.source, accepted_at = COALESCE(excluded.accepted_at, workflow_keyed_tools.accepted_at)
""")
# Only a name that no worker has used: one that is running would go on without the salt.
_SALT_IF_NEW = text("""
    INSERT INTO workflow_salts (tool, salt) SELECT :tool, salt FROM workflow_salts WHERE tool = '*'
        AND NOT EXISTS (SELECT 1 FROM workflow_keyed_tools WHERE tool = :tool)
        AND NOT EXISTS (SELECT 1 FROM workflow_operations WHERE tool = :tool)
    ON CONFLICT DO NOTHING
""")
# Two apps that start together must not both find a name free.
_ONE_AT_A_TIME = text(f"SELECT pg_advisory_xact_lock({int.from_bytes(b'registry')})")
_IS_CALL = text("(workflow_steps.kind = 'function_call' OR workflow_steps.kind = 'mcp_approval_request')")
_MADE_IT = (steps.c.task_id == operations.c.task_id) & (steps.c.call_id == operations.c.call_id) & _IS_CALL
_SALT = select(tasks.c.salt).where(tasks.c.id == operations.c.task_id).correlate(operations).scalar_subquery()
_CALLS = select(operations.c.id, operations.c.tenant, operations.c.task_id, operations.c.call_id, AS_RUN, _SALT)
_SET_LIKENESS = operations.update().where(operations.c.id == bindparam("operation_id"))


class Deploy(NamedTuple):
    """An agent's tools as they are today, each under the name of its operations."""

    agent: str
    keyings: Mapping[str, Keying | None]  # None for a tool whose calls never meet an old operation
    shared: Collection[tuple[str, str]]  # each other agent of this process, with a name for which it has the same tool
    hides_values: bool = False


@dataclass(frozen=True, slots=True)
class Registered(CommitPart):
    """A keyed tool's row, as it was when this process started. A commit that plans a call by its key checks it.

    After an `accept`, old and new workers would give one operation two ids, and each would carry it out.
    """

    agent: str
    tool: str
    accepted_at: float | None

    stage = Stage.CHECK

    @classmethod
    def store(cls, commit: Commit, parts: Sequence[tuple[Append, Self]]) -> None:
        for registered in {part for _, part in parts}:
            row = commit.connection.execute(_ACCEPTED_AT, {"agent": registered.agent, "tool": registered.tool}).first()
            if row is None or row.accepted_at != registered.accepted_at:
                raise DefinitionError(
                    f"A change to {registered.tool} of agent {registered.agent} was accepted after this process "
                    "started. Its tasks are left to the others. Start it again with today's code."
                )


class StoredCall(NamedTuple):
    """The call that last attempted an operation."""

    operation_id: str
    tenant: str | None
    task_id: str
    call_id: str
    arguments: str | None  # None once erased
    salt: str | None  # its task's


def declared_changes(connection: Connection, deploy: Deploy) -> dict[str, str]:
    """How today's declarations could make an old operation look new, or pass for another tool's.

    A change to a key is listed under the name of its operations.
    """
    relevant = (keyed_tools.c.agent == deploy.agent) | keyed_tools.c.tool.in_(deploy.keyings)
    rows = connection.execute(select(keyed_tools).where(relevant).order_by(keyed_tools.c.agent)).all()
    own = {row.tool: row for row in rows if row.agent == deploy.agent}
    new = ", ".join(sorted(name for name, keying in deploy.keyings.items() if keying and name not in own))
    changes = {}
    for name, row in sorted(own.items()):
        if name in deploy.keyings:
            if (today := keying.signature if (keying := deploy.keyings[name]) else "none") != row.signature:
                changes[name] = f"the key of {name} changed from [{row.signature}] to [{today}]"
        elif new:
            changes[name] = f"{name} may have been renamed to {new}"
        elif not row.signature.endswith(WITHIN_A_TASK) and has_operations(connection, name, 0.0):
            changes[name] = f"{name} was dropped, and has operations that another tool could do again"
    for name, keying in sorted(deploy.keyings.items()):
        others = [row for row in rows if row.tool == name and row.agent != deploy.agent]
        if keying and (clash := next(_clashes(deploy, name, keying, own.get(name), others), None)):
            changes[f"{name} in another agent"] = clash
    return changes


def _clashes(
    deploy: Deploy, name: str, keying: Keying, own: Row[Any] | None, others: Sequence[Row[Any]]
) -> Iterator[str]:
    """Only an agent that brings the name is compared. Once it has it, a deploy may reword its tool."""
    shared = [row for row in others if not row.signature.endswith(WITHIN_A_TASK)]
    if own is None and shared and all(row.signature != keying.signature for row in others):
        yield f"the key of {name} is [{keying.signature}], but was [{shared[0].signature}] in agent {shared[0].agent}"
    # Format version 1 recorded no shapes. Of the agents that it knew, the first to run again sets the shape.
    compared = shared if own is None else [row for row in shared if row.shape] if own.shape is None else []
    is_same = any(row.shape == keying.shape or (row.agent, name) in deploy.shared for row in compared)
    if compared and not is_same and not keying.signature.endswith(WITHIN_A_TASK):
        yield (
            f"{name} is also a tool of agent {compared[0].agent}, with another description or other parameters, "
            f'and would be given its results (to keep them apart, use @tool(operation="..."))'
        )


def stored_source(connection: Connection, agent: str, name: str) -> tuple[str | None, float]:
    """What the key's code was when it was last found sound, and when a change to it was last accepted."""
    rows = connection.execute(select(keyed_tools).where(keyed_tools.c.tool == name)).all()
    first = min(rows, key=lambda row: (row.agent != agent, -(row.accepted_at or 0.0)), default=None)
    return (first.source, first.accepted_at or 0.0) if first else (None, 0.0)


def registered(connection: Connection, agent: str) -> list[Registered]:
    columns = (keyed_tools.c.agent, keyed_tools.c.tool, keyed_tools.c.accepted_at)
    return [Registered(*row) for row in connection.execute(select(*columns).where(keyed_tools.c.agent == agent)).all()]


def read_salts(connection: Connection) -> dict[str, str]:
    return {row.tool: row.salt for row in connection.execute(select(salts)).all()}


def has_operations(connection: Connection, name: str, since: float) -> bool:
    query = select(operations.c.id).where(operations.c.tool == name, operations.c.started_at > since)
    return connection.execute(query.limit(1)).first() is not None


class KeyedCalls(NamedTuple):
    """The calls whose operations today's tool must name as they were named then: one agent's, or any's."""

    agent: str | None
    name: str
    keying: Keying
    since: float


def page_of_calls(connection: Connection, calls: KeyedCalls, after: str, size: int) -> tuple[list[StoredCall], str]:
    """Those of the log's next `size` operations by id, and the last of those ids. It is empty past the end."""
    page = select(operations.c.id).where(operations.c.id > after).order_by(operations.c.id).limit(size).subquery()
    last = connection.scalar(select(func.max(page.c.id))) or ""
    # Through its index, the tool's name would have each page read all of its operations.
    within = operations.c.id > after, operations.c.id <= last, operations.c.tool + "" == calls.name
    return [StoredCall(*row) for row in connection.execute(_query_for(calls).where(*within)).all()], last


def sample_calls(connection: Connection, calls: KeyedCalls, size: int) -> list[StoredCall]:
    # Keys change their form over time, so the latest tasks' calls come first.
    latest = select(tasks.c.id).order_by(tasks.c.created_at.desc()).limit(_LATEST_TASKS).correlate(None)
    named = (
        select(steps.c.operation_id).where(steps.c.task_id.in_(latest), steps.c.kind == "tool_planned").correlate(None)
    )
    query = _query_for(calls).where(operations.c.tool == calls.name).limit(size)
    recent = query.where(operations.c.id.in_(named)).order_by(operations.c.started_at.desc())
    rows = [*connection.execute(recent).all()[: size // 2], *connection.execute(query).all()]
    return list(dict.fromkeys(StoredCall(*row) for row in rows))[:size]


def _query_for(calls: KeyedCalls) -> Select[Any, Any, Any, Any, Any, Any]:
    agent, name, keying, since = calls
    query = _CALLS.join(steps, _MADE_IT).join(tasks, tasks.c.id == operations.c.task_id)
    query = query.where(operations.c.started_at > since, steps.c.content.is_not(None))
    keyed_otherwise = select(keyed_tools.c.agent).where(
        keyed_tools.c.tool == name, keyed_tools.c.signature != keying.signature
    )
    whose = tasks.c.agent == agent if agent else tasks.c.agent.not_in(keyed_otherwise)
    if keying.source or keying.signature.endswith(WITHIN_A_TASK):
        # A later attempt may be that of a follow-up or a redo, whose own id is not the one that named the operation.
        stands_alone = tasks.c.parent_id.is_(None) & tasks.c.redo_of.is_(None)
        query = query.where((operations.c.attempt == 1) | stands_alone)
    return query.where(whose)


def calls_without_likeness(connection: Connection, name: str, size: int) -> list[StoredCall]:
    """Those of format version 1, until `set_likeness`."""
    query = _CALLS.outerjoin(steps, _MADE_IT).where(operations.c.tool == name, operations.c.key_likeness.is_(None))
    return [StoredCall(*row) for row in connection.execute(query.limit(size)).all()]


def set_likeness(connection: Connection, found: Mapping[str, tuple[int, int]]) -> None:
    """It is derived from the key, and so is no change to the operation."""
    rows = [
        {"operation_id": id, "key_likeness": key, "tenant_likeness": tenant}
        for id, (key, tenant) in sorted(found.items())
    ]
    connection.execute(_SET_LIKENESS, rows)


def register(connection: Connection, deploy: Deploy, digest: str, body: str) -> list[str]:
    """Stores nothing if there are changes, which it returns."""
    if connection.dialect.name == "postgresql":
        connection.execute(_ONE_AT_A_TIME)
    if not (changes := declared_changes(connection, deploy)):
        _put_keyings(connection, deploy, (), 0.0)
        connection.execute(_ADD_DEFINITION, {"hash": digest, "body": body})
    return list(changes.values())


def accept(connection: Connection, deploy: Deploy, changes: Mapping[str, str], author: Author) -> None:
    if connection.dialect.name == "postgresql":
        connection.execute(_ONE_AT_A_TIME)
    keyed = [name for name, keying in deploy.keyings.items() if keying]
    connection.execute(
        keyed_tools.delete().where(keyed_tools.c.agent == deploy.agent, keyed_tools.c.tool.not_in(keyed))
    )
    _put_keyings(connection, deploy, changes, author.now.at)
    event = author.event(ACCEPT) | {"status": f"{deploy.agent}: {'; '.join(changes.values())}"}
    connection.execute(events.insert().values(event))


def _put_keyings(connection: Connection, deploy: Deploy, accepted: Collection[str], now: float) -> None:
    rows = [
        {"agent": deploy.agent, "tool": name, "accepted_at": now if name in accepted else None, **keying._asdict()}
        for name, keying in sorted(deploy.keyings.items())
        if keying
    ]
    if rows and deploy.hides_values:
        connection.execute(_SALT_IF_NEW, [{"tool": row["tool"]} for row in rows])
    if rows:
        connection.execute(_PUT_KEYING, rows)
