"""Checks what a caller submits, and gathers what a follow-up or a task of a thread inherits."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, TypedDict

from workflow.common.errors import InputError
from workflow.common.keywords import check_keywords
from workflow.common.threads import helper_threads
from workflow.definition.agent import Agent
from workflow.engine.files import with_files
from workflow.engine.host import Host
from workflow.features.threads import threads
from workflow.features.threads.follow_ups import check_parent, follow_up
from workflow.store.new_tasks import Input, NewTask, start_time, submission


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


async def checked_submission(host: Host, agent: Agent | str, input: Input, options: TaskOptions) -> NewTask:
    check_keywords(options, TaskOptions)
    known = host.app.agent(agent)
    await host.open()
    files, follows = options.get("files"), options.get("follows")
    if follows is not None and options.get("thread") is not None:
        raise InputError("A task in a thread follows the one before it. Leave out either follows or thread.")
    parent = None if follows is None else (await helper_threads.call(host.records.logs, [await host.row(follows)]))[0]
    if parent:
        check_parent(parent, options.get("tenant"))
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
    )
    if new.step.thread is not None:
        thread = threads.ThreadKey(new.step.thread, new.step.tenant)
        return replace(new, history=await host.store.read_async(partial(threads.steps_to_mask_by, thread=thread)))
    if parent is None:
        return new
    return await host.store.read_async(partial(follow_up, new=new, parent=parent, now=host.store.clock.moment()))
