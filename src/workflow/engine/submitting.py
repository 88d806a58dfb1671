"""Makes a task of what a caller submits: its options, its files, and the history that it continues."""

import base64
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from workflow.common.errors import InputError, check_keywords
from workflow.common.text import Json
from workflow.common.threads import helper_threads
from workflow.definition.agent import Agent
from workflow.engine.host import Host
from workflow.features.threads import threads
from workflow.features.threads.follow_ups import check_parent, follow_up
from workflow.ledger.attachments import media_type
from workflow.store.new_tasks import Input, NewTask, start_time, submission

# The API's limit for one request.
MAX_FILE_BYTES = 50_000_000
# The API sees other pictures, such as SVG, only as files.
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class TaskOptions(TypedDict, total=False):
    """The keyword options of `run`, `stream` and `submit`."""

    id: str | None
    tenant: str | None
    context: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None
    files: Sequence[str | os.PathLike[str]]
    follows: str | None  # the id of a finished task whose history this one continues
    thread: str | None  # its tasks run one at a time, in order, each following the one before
    instructions: str | None  # in place of the agent's
    model: str | None  # likewise
    priority: int  # workers take higher ones first
    not_before: datetime | timedelta | None


async def checked_submission(host: Host, agent: Agent | str, input: Input, options: TaskOptions) -> NewTask:
    """The task that a caller asks for, not yet stored. Raises InputError."""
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


def with_files(input: Input, files: Sequence[str | os.PathLike[str]]) -> Input:
    """The input as a list of items, with the files' content added as the user's."""
    paths = [files] if isinstance(files, str | os.PathLike) else files
    if not isinstance(paths, Iterable) or not isinstance(input, str | list | tuple):
        raise InputError("Give the input as text or a list of items, and the files as a list of paths.")
    parts, room = [], MAX_FILE_BYTES
    for path in paths:
        content = _read_file(path, room)
        room -= len(content)
        parts.append(_input_part(Path(path), content))
    if isinstance(input, str):
        return [{"role": "user", "content": [{"type": "input_text", "text": input}, *parts]}]
    return [*input, {"role": "user", "content": parts}]


def _read_file(path: str | os.PathLike[str], room: int) -> bytes:
    """A file's content. Raises InputError if it cannot be read, is empty, or has over `room` bytes."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(room + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (TypeError, ValueError):
        raise InputError("One of the files is not a path. Give each as a str or a Path.") from None
    if len(content) > room:
        raise InputError(f"The files are over {MAX_FILE_BYTES:,} bytes together. Upload them and pass file_id.")
    if not content:
        raise InputError(f"The file {path} is empty. Leave it out.")
    return content


def _input_part(path: Path, content: bytes) -> Json:
    kind = media_type(path)
    url = f"data:{kind};base64,{base64.b64encode(content).decode()}"
    if kind in _IMAGES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "filename": path.name, "file_data": url}
