"""Makes again the writes of transactional tools, which went back with the backup.

An event marks each as lost in the transaction that copies its operation. Another marks it as made in the transaction
that makes it, so a recovery that is killed and run again makes each once.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from workflow.common.errors import ToolError
from workflow.common.paging import in_pages
from workflow.common.text import loads
from workflow.common.threads import helper_threads
from workflow.database.store import Store
from workflow.database.tables import events, operations
from workflow.definition.agent import Agent
from workflow.definition.context import ToolContext, Undoing
from workflow.definition.tool import Tool
from workflow.features.restores.findings import RECOVER, RecoveryFinding
from workflow.ledger.operation import Operation, Rewrite, must, transition
from workflow.ledger.results import finished_result_json
from workflow.ledger.storage import from_row, lock_operation, read_operation
from workflow.ledger.transactional import ToolConnections
from workflow.loop.task import Task
from workflow.runtime.lifespans import Lifespans
from workflow.store.decisions import Author
from workflow.store.effects_failed import read_effects_failed
from workflow.store.first_calls import read_context, read_first_call
from workflow.store.tasks import PAGE, read_log, read_rows

_LOST, _MADE_AGAIN, _FINISH = "write_taken_back", "write_made_again", "finish"
_ERASED = "its arguments were erased. Make them by hand."
_WAITS = "they come after a call for the same key, which raised. Mend that, and run this again."


class LostWrite(NamedTuple):
    operation_id: str
    tool: str
    task_id: str

    def finding(self, why: str) -> RecoveryFinding:
        message = f"The writes of {self.tool} went back with the backup, and were not made again: {why}"
        return RecoveryFinding("write_lost", message, self.task_id, self.operation_id)


def note_lost(connection: Connection, operation_ids: Iterable[str], author: Author) -> None:
    # With no task, so that pruning one does not take the mark away.
    if rows := [author.event(RECOVER) | {"operation_id": id, "status": _LOST} for id in dict.fromkeys(operation_ids)]:
        connection.execute(events.insert(), rows)


def made_again_in(connection: Connection, event_ids: Sequence[int]) -> list[str]:
    """The operations whose writes these events made again. A restore takes those back as it does any others."""
    made = select(events.c.operation_id).where(events.c.status == _MADE_AGAIN)
    return [id for page in in_pages(event_ids, PAGE) for id in connection.scalars(made.where(events.c.id.in_(page)))]


def still_lost(connection: Connection) -> list[LostWrite]:
    """In the order in which they were first made. To finish careful mode gives them up."""
    marks = select(events.c.operation_id, events.c.status).where(events.c.action == RECOVER)
    lost = set[str]()
    for id, status in connection.execute(marks.order_by(events.c.id)).all():
        if status == _LOST:
            lost.add(id)
        elif status in (_MADE_AGAIN, _FINISH):
            lost -= {id} if id else lost
    read = select(operations.c.settled_at, operations.c.id, operations.c.tool, operations.c.task_id)
    found = (connection.execute(read.where(operations.c.id.in_(page))).all() for page in in_pages(lost, PAGE))
    return [LostWrite(*row[1:]) for row in sorted(tuple(row) for page in found for row in page)]


def make_again(store: Store, agents: Mapping[str, Agent], author: Author) -> tuple[int, list[RecoveryFinding]]:
    """Returns how many were made, and a finding for each that was not, or gave another result."""
    if not (lost := store.read(still_lost)):
        return 0, []
    # In a thread, since the caller's may have an event loop.
    findings = helper_threads.submit(lambda: asyncio.run(_make_all(store, lost, agents, author))).result()
    return len(lost) - sum(each.code == "write_lost" for each in findings), findings


def foresee(connection: Connection, agents: Mapping[str, Agent]) -> tuple[int, list[RecoveryFinding]]:
    """The outcome of `make_again`, with nothing changed. It cannot know what a tool will raise or return."""
    lost = still_lost(connection)
    findings = [each.finding(call) for each in lost if isinstance(call := _stored_call(connection, each, agents), str)]
    return len(lost) - len(findings), findings


class _Call(NamedTuple):
    agent: Agent
    tool: Tool
    arguments: dict[str, Any]


def _stored_call(connection: Connection, lost: LostWrite, agents: Mapping[str, Agent]) -> _Call | str:
    """The call that made the writes, or why it cannot be made again."""
    row = read_rows(connection, [lost.task_id]).get(lost.task_id)
    operation = from_row(connection.execute(select(operations).filter_by(id=lost.operation_id)).mappings().one())
    if row is None or (arguments := read_first_call(connection, operation).arguments) is None:
        return _ERASED
    agent = agents.get(row.agent)
    tool = next((each for each in agent.runnable.values() if each.operation == lost.tool), None) if agent else None
    if agent is None or tool is None:
        return f"that needs the tool, of agent {row.agent}. Give --from-log together with --app."
    if tool.policy.effect is not operation.policy.effect:
        return "the tool is no longer transactional. Restore that, or make them by hand."
    if tool.task_parameter:
        subject = _subject_of(connection, row.id, agents)
        return _Call(agent, tool, {tool.task_parameter: subject}) if subject else _ERASED
    try:
        return _Call(agent, tool, tool.parse(arguments))
    except ValueError:
        return "its arguments no longer fit the tool. Restore that, or make them by hand."


def _subject_of(connection: Connection, notice_id: str, agents: Mapping[str, Agent]) -> Task | None:
    """The task that a notice told of, as it stood then. None if it has been erased."""
    submitted = read_log(connection, notice_id).state().submitted
    if submitted is None or submitted.about is None:
        return None
    id, seq = submitted.about
    if (log := read_log(connection, id)).row.erased_at is not None:
        return None
    task = Task.of(log.state(seq), effects_failed=read_effects_failed(connection, [id]).get(id, ()))
    return agents[task.agent].typed(task) if task.agent in agents else task


def _ties(connection: Connection, id: str) -> set[object]:
    """What an operation has in common with its undo, and with the other operations of its key."""
    key = operations.c.tool, operations.c.tenant, operations.c.key_likeness
    undo_id, tool, tenant, likeness = connection.execute(select(operations.c.undo_id, *key).filter_by(id=id)).one()
    return {id, undo_id or id, id if likeness is None else (tool, tenant, likeness)}


async def _make_all(
    store: Store, lost: Sequence[LostWrite], agents: Mapping[str, Agent], author: Author
) -> list[RecoveryFinding]:
    findings, lifespans = list[RecoveryFinding](), Lifespans()
    held = set[object]()  # the ties of those that raised, or wait for one that did
    with closing(ToolConnections(store.database)) as connections:
        try:
            for each in lost:
                if isinstance(call := store.read(partial(_stored_call, lost=each, agents=agents)), str):
                    findings.append(each.finding(call))
                    continue
                if held & (ties := store.read(partial(_ties, id=each.operation_id))):
                    held |= ties
                    findings.append(each.finding(_WAITS))
                    continue
                work = partial(
                    _write, store=store, lost=each, call=call, deps=await lifespans.deps_of(call.agent), author=author
                )
                try:
                    findings += await helper_threads.call(connections.transaction().run, call.tool.policy.timeout, work)
                except Exception as error:  # its words may hold a sensitive value
                    held |= ties
                    raised = error.code if isinstance(error, ToolError) else type(error).__name__
                    findings.append(each.finding(f"the tool raised {raised}. Mend that, and run this again."))
        finally:
            await lifespans.close()
    return findings


def _write(
    connection: Connection, store: Store, lost: LostWrite, call: _Call, deps: Any, author: Author
) -> tuple[list[RecoveryFinding], Operation | None]:
    id, now, tool = lost.operation_id, store.clock.moment(), call.tool
    latest = select(events.c.status).where(events.c.operation_id == id, events.c.status.in_([_LOST, _MADE_AGAIN]))
    operation = lock_operation(connection, id, now)
    if operation is None or connection.scalar(latest.order_by(events.c.id.desc()).limit(1)) != _LOST:
        return [], None  # another recovery has made it meanwhile
    target_id = connection.scalar(select(operations.c.id).where(operations.c.undo_id == id))
    target = read_operation(connection, target_id, now) if target_id else None
    context = ToolContext(
        task_id=operation.task_id,
        call_id=operation.call_id or "",
        operation_id=id,
        idempotency_key=f"{id}-{operation.attempt}",
        attempt=operation.attempt,
        deadline=now.at + tool.policy.timeout,
        tenant=operation.tenant,
        context=read_context(connection, operation.task_id) or {},
        deps=deps,
        connection=connection,
        undoing=target and Undoing(target.id, loads(target.data or "null"), target.data is None),
    )
    value = tool.function(context, **call.arguments) if tool.takes_context else tool.function(**call.arguments)
    findings = []
    if operation.data is not None and loads(finished_result_json(value, tool.name)[0]) != loads(operation.data):
        message = (
            f"{tool.name} was run again, and gave another result than its task was told. Check what relied on that."
        )
        findings.append(RecoveryFinding("result_differs", message, lost.task_id, id))
        findings[0].log(connection, author)
    connection.execute(events.insert(), author.event(RECOVER) | {"operation_id": id, "status": _MADE_AGAIN})
    return findings, must(transition(operation, Rewrite(), now))
