"""Checks what a task is submitted with, and gives its row and its first step."""

import hashlib
import json
import secrets
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, cast

from pydantic_core import to_jsonable_python

from workflow.common.codes import Role, Status
from workflow.common.errors import InputError, TaskConflict
from workflow.common.text import MAX_DEPTH, MAX_NAME_CHARS, Json, dumps, is_name, loads, too_deep
from workflow.definition.agent import Agent
from workflow.definition.options import MAX_SECONDS
from workflow.features.masking.masker import Masker
from workflow.features.tracing.observer import with_caller
from workflow.log.steps import Step, Submitted, changed
from workflow.loop import wording
from workflow.runtime.resources import sensitive_fields
from workflow.store.appends import Append, Release
from workflow.store.tasks import TaskRow

Input = str | Sequence[Mapping[str, Any]]

# The API takes 50 MB of files in one request, which is 67 million characters of base64.
MAX_SUBMISSION_CHARS = 70_000_000
# Each priority in use costs a worker one more look into the queue.
MAX_PRIORITY = 100


@dataclass(frozen=True, slots=True)
class Submission:
    id: str
    fingerprint: str
    row: Json
    step: Submitted
    history: Sequence[Step] = ()  # of the tasks that it follows up

    def queued(self, worker: str, now: float) -> Append:
        """The write that stores the task for a worker to claim."""
        step = with_caller(changed(self.step, seq=1, at=now, actor=worker))
        if masker := Masker.knowing(self.history, step.sensitive or {}, step.mask or ()):
            step = masker.mask(step)
        row = self.row | {"created_at": now}
        return Append(
            self.id,
            0,
            0,
            [step],
            release=Release(Status.QUEUED, due_at=max(now, self.step.not_before or now)),
            new_task=row,
        )

    def check_same(self, stored: TaskRow) -> None:
        if not stored.has_fingerprint(self.fingerprint):
            raise TaskConflict(
                f"The id {self.id} already belongs to a task with another agent, input, tenant or context. "
                f"Choose a new id, or look at that task with: workflow show {self.id}"
            )


def check_priority(priority: object) -> int:
    if type(priority) is not int or abs(priority) > MAX_PRIORITY:
        raise InputError(
            f"The priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}, not {priority!r}."
        )
    return priority


def start_time(not_before: object, now: float) -> float | None:
    if not_before is None:
        return None
    is_aware = isinstance(not_before, datetime) and not_before.utcoffset() is not None
    if not (is_aware or isinstance(not_before, timedelta)):
        raise InputError("not_before must be a datetime with a time zone, or a timedelta from now.")
    at = (
        not_before.timestamp()
        if isinstance(not_before, datetime)
        else now + cast(timedelta, not_before).total_seconds()
    )
    if at > now + MAX_SECONDS:
        raise InputError("not_before is more than ten years away. Give a nearer time.")
    return at


def new_task_id() -> str:
    return f"task_{uuid.uuid4().hex}"


def submission(
    agent: Agent,
    input: Input,
    *,
    id: str | None = None,
    tenant: str | None = None,
    context: Mapping[str, Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    instructions: str | None = None,
    model: str | None = None,
    parent: tuple[str, int] | None = None,
    left_open: Mapping[str, str] | None = None,
    batch: str | None = None,
    priority: int = 0,
    not_before: float | None = None,
    thread: str | None = None,
    role: Role | None = None,
) -> Submission:
    """`parent` is the id and the last step of the task whose history this one continues."""
    if not (agent.has_model or role is Role.CALL):
        raise InputError(f"{agent.name} is a ledger, and has no model to give a task to. Use ledger.call, or an Agent.")
    task_id = new_task_id() if id is None else id
    for name, value in (("id", task_id), ("tenant", tenant), ("thread", thread)):
        if value is not None and not (is_name(value) and value.strip() and value.isprintable()):
            raise InputError(f"The {name} must be printable text of 1 to {MAX_NAME_CHARS} characters.")
    is_items = isinstance(input, list | tuple) and all(isinstance(item, Mapping) for item in input)
    if not (input.strip() if isinstance(input, str) else is_items and input):
        raise InputError("The input is empty or of the wrong kind. Give text, or a list of Responses input items.")
    if not (isinstance(context, Mapping | None) and isinstance(metadata, Mapping | None)):
        raise InputError('Context and metadata must be objects, such as {"user": "u1"}.')
    if not isinstance(instructions, str | None):
        raise InputError("The instructions must be text.")
    if model is not None and not (is_name(model) and model.strip()):
        raise InputError("The model must be a model's name. Give one, or leave it out to use the agent's.")
    given = {"input": input, "context": context or None, "metadata": metadata or None, "instructions": instructions}
    given["model"] = model
    content = _content({name: value for name, value in given.items() if value is not None})
    stored = loads(content)

    compared = [agent.name, stored["input"], tenant, stored.get("context"), instructions, parent and parent[0]]
    compared += [model] if model else []
    compared += [{"thread": thread}] if thread else []
    fingerprint = hashlib.sha256(json.dumps(compared, sort_keys=True).encode()).hexdigest()[:32]
    step = Submitted(
        agent=agent.name,
        limits=agent.limits,
        tenant=tenant,
        parent=parent,
        batch=batch,
        role=role,
        priority=check_priority(priority),
        not_before=not_before,
        thread=thread,
        names_calls=bool(agent.format and agent.format.has_reports),
        sensitive=sensitive_fields(agent) or None,
        mask=agent.masks or None,
        on_finished=agent.on_finished.name if agent.on_finished else None,
        left_open=left_open or None,
        not_run=wording.NOT_RUN if parent else None,
        content=content,
        parsed=stored,
    )
    row: Json = {"id": task_id, "agent": agent.name, "fingerprint": fingerprint, "tenant": tenant}
    row |= {"batch": batch, "priority": priority or None, "thread": thread}
    if role:
        row["role"] = role
    if agent.hides_values:
        row["salt"] = secrets.token_hex(16)
    return Submission(task_id, fingerprint, row | {"parent_id": parent and parent[0]}, step)


def _with_sets_sorted(plain: Any, given: Any) -> Any:
    """`plain` is the JSON form of `given`. A set's order differs between processes, so a rerun would be refused."""
    if isinstance(plain, dict):
        fields = given if isinstance(given, Mapping) else {name: getattr(given, name, None) for name in plain}
        return {name: _with_sets_sorted(value, fields.get(name)) for name, value in plain.items()}
    if isinstance(plain, list) and isinstance(given, list | tuple) and len(plain) == len(given):
        return list(map(_with_sets_sorted, plain, given))
    return sorted(plain, key=dumps) if isinstance(plain, list) and isinstance(given, set | frozenset) else plain


def _content(parts: Json) -> str:
    try:
        plain = {name: part if isinstance(part, str) else to_jsonable_python(part) for name, part in parts.items()}
        if "context" in plain:
            plain["context"] = _with_sets_sorted(plain["context"], parts["context"])
        text = dumps(plain)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The input, context and metadata must be JSON: {error}") from None
    if too_deep(plain, text):
        raise InputError(f"The input, context or metadata is nested over {MAX_DEPTH} deep. Flatten it.")
    if len(text) > MAX_SUBMISSION_CHARS:
        raise InputError(f"The submission is over {MAX_SUBMISSION_CHARS:,} characters. Pass large files by file_id.")
    return text
