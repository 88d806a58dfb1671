"""Checks what a caller submits, and gathers what a follow-up or a task of a thread inherits."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypedDict

from workflow.common.codes import FINISHED
from workflow.common.commands import command_line
from workflow.common.errors import InputError
from workflow.common.keywords import check_keywords
from workflow.common.text import dumps
from workflow.common.threads import helper_threads
from workflow.database.store import Store
from workflow.definition.agent import Agent
from workflow.engine.files import with_files
from workflow.engine.host import Host
from workflow.features.threads import threads
from workflow.features.threads.follow_ups import UNDO_NOTE, left_open, left_unknown
from workflow.ledger.storage import read_operation
from workflow.log.steps import changed
from workflow.loop.decisions import operations_of
from workflow.runtime.submission import Input, Submission, start_time, submission
from workflow.store.family import news_of_undos
from workflow.store.tasks import Log


class TaskOptions(TypedDict, total=False):
    id: str | None
    tenant: str | None
    context: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None
    files: Sequence[str | os.PathLike[str]]
    follows: str | None  # the id of a finished task whose history this one continues
    thread: str | None  # its tasks run one at a time, in order, each following the one before
    instructions: str | None  # in place of the agent's
    priority: int  # workers take higher ones first
    not_before: datetime | timedelta | None
    model: str | None  # likewise


async def checked_submission(host: Host, agent: Agent | str, input: Input, options: TaskOptions) -> Submission:
    check_keywords(options, TaskOptions)
    known = host.app.agent(agent)
    await host.open()
    files, follows = options.get("files"), options.get("follows")
    if follows is not None and options.get("thread") is not None:
        raise InputError("A task in a thread follows the one before it. Leave out either follows or thread.")
    parent = None if follows is None else await _parent(host, follows, options.get("tenant"))
    new = submission(
        known,
        await helper_threads.call(with_files, input, files) if files else input,
        id=options.get("id"),
        tenant=options.get("tenant"),
        context=options.get("context"),
        metadata=options.get("metadata"),
        instructions=options.get("instructions"),
        priority=options.get("priority", 0),
        not_before=start_time(options.get("not_before"), host.store.clock.now()),
        model=options.get("model"),
        thread=options.get("thread"),
        parent=(parent.row.id, parent.row.last_seq) if parent else None,
        left_open=await _left_open(host.store, parent) if parent else None,
    )
    if new.step.thread is not None:
        thread = threads.ThreadKey(new.step.thread, new.step.tenant)
        return replace(new, history=await host.store.read_async(partial(threads.steps_to_mask_by, thread=thread)))
    if parent is None:
        return new
    # The keys and digests of the operations that it may ask for again can be compared only under their salt.
    if parent.row.salt and left_unknown(parent.state(), new.step.left_open or {}):
        new = replace(new, row=new.row | {"salt": parent.row.salt})
    if note := await host.store.read_async(partial(news_of_undos, parent=parent)):
        content = new.step.value() | {UNDO_NOTE: note}
        new = replace(new, step=changed(new.step, content=dumps(content), parsed=content))
    return replace(new, history=parent.all_steps())


async def _left_open(store: Store, parent: Log) -> dict[str, str]:
    state, now = parent.state(), store.clock.moment()
    ids = operations_of(state)
    found = await store.read_async(lambda connection: {id: read_operation(connection, id, now) for id in ids})
    return left_open(state, found)


async def _parent(host: Host, id: str, tenant: str | None) -> Log:
    log = (await helper_threads.call(host.records.logs, [await host.row(id)]))[0]
    state = log.state()
    if log.row.status not in FINISHED:
        raise InputError(
            f"Task {id} is {log.row.status}. Finish it before following it up, or end it with: "
            f"{command_line('cancel', [], [id])}"
        )
    if log.row.erased_at is not None or any(steps[0].content is None for _, steps in log.ancestors):
        raise InputError(f"The history of task {id} was erased. Start a new task instead.")
    if state.has_no_model:
        raise InputError(f"Task {id} has no model, and so no history to follow up. Start a new task instead.")
    if state.tenant != tenant:
        raise InputError(f"Task {id} belongs to another tenant. Give the follow-up the same tenant.")
    return log
