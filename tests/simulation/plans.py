"""Plans: what a task is to do. The scripted model and the procedures both follow them.

A plan is a list of steps, each of which is one of these:

- text, such as "hold_seat A" or "charge A 500";
- a list, which is a plan for the agent `helper`, or `{"errand": plan}` for that procedure;
- "again", which follows a child, and asks for the same once more if that one failed;
- a group, such as `{"all": steps}`. See `procedures` for each kind. The model takes a group's steps in turn.
"""

import json
from dataclasses import dataclass

GROUPS = ("all", "all_or_errors", "try", "compensate")
CHILDREN = ("helper", "errand")
UNDOS = {"hold_seat": "free_seat", "book_room": "cancel_room", "rent_car": "return_car"}


def message(label, tenant, plan):
    """The label is the task's id, or for a child its place in its parent's plan."""
    return json.dumps({"label": label, "tenant": tenant, "plan": plan})


def submission_of(id, tenant, plan, thread=None, *, procedure=False):
    """The arguments of `submit` or `run`, less the id. A procedure has no thread."""
    if procedure:
        return {"agent": "booking", "input": {"message": message(id, tenant, plan)}, "tenant": tenant}
    return {"agent": "desk", "input": message(id, tenant, plan), "tenant": tenant, "thread": thread}


def row_of(id, tenant, plan, *, procedure=False):
    """A row of a batch. A procedure's columns are its arguments."""
    return {"id": id, "message" if procedure else "input": message(id, tenant, plan), "tenant": tenant}


def message_in(given):
    """That of a row, or of a task's input."""
    return given if isinstance(given, str) else given.get("message") or given["input"]


def group_of(step):
    """The kind of group that the step is, or None."""
    return next((kind for kind in GROUPS if kind in step), None) if isinstance(step, dict) else None


def is_child(step):
    return not (isinstance(step, str) or group_of(step))


def without_groups(plan):
    return [each for step in plan for each in (step[group_of(step)] if group_of(step) else [step])]


def call_for(step, label=None, tenant=None):
    """The tool's name and the arguments for one step."""
    if isinstance(step, list):
        return "helper", {"input": message(label, tenant, step)}
    if isinstance(step, dict):
        return "errand", {"message": message(label, tenant, step["errand"])}
    name, *words = step.split()
    if not words:
        return name, {"text": label}
    if len(words) > 1:
        return name, {"trip": words[0], "cents": int(words[1])}
    return name, {"trip": words[0]} | ({"cabin": "economy"} if name.endswith("seat") else {})


def subject_of(arguments):
    return arguments.get("trip") or arguments.get("text")


@dataclass(frozen=True)
class Call:
    """A call that the model, a procedure or a direct caller made."""

    id: str | None
    label: str  # of the message that it serves
    tool: str
    tenant: str | None
    arguments: dict
    made_at: int

    @property
    def purpose(self):
        return self.tool, self.tenant, subject_of(self.arguments)
