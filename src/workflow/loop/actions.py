"""What `decide` can ask for, and what it must be told beyond the steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workflow.common.codes import BlockReason, Verdict, WaitReason
from workflow.ledger.operation import Operation, Rewind
from workflow.ledger.policy import Policy
from workflow.log.steps import RequestSent, Step
from workflow.loop.state import Call


class ToolTerms(NamedTuple):
    """A tool as it is deployed today."""

    name: str
    policy: Policy
    has_reconciler: bool = False
    may_need_approval: bool = False
    exact_key: bool = False
    has_shared_key: bool = True  # a key, and no scope
    approval_timeout: float | None = None
    is_child: bool = False
    is_offered: bool = True  # to the model
    has_undo: bool = False


class Pause(NamedTuple):
    """Of every client that a task could use. `until` is infinite if it lasts for the rest of the run."""

    name: str
    until: float
    message: str


@dataclass(frozen=True, slots=True)
class Write:
    """Append these steps, and store the operation's next version with them or not at all."""

    steps: Sequence[Step]
    operation: Operation | None = None
    verdict: Verdict | None = None  # to be logged for the operation's own task, which is not this one
    replays: Operation | None = None  # the success that the steps pass on, which must not have changed


@dataclass(frozen=True, slots=True)
class Look:
    operation_id: str


@dataclass(frozen=True, slots=True)
class Plan:
    """Check the arguments against today's tool, and derive the operation unless the call is bound to its own."""

    call: Call
    tool: ToolTerms
    keeps_operation: bool = False
    is_undone: bool = False  # the operation that it was planned for


@dataclass(frozen=True, slots=True)
class Attempt:
    call: Call
    tool: ToolTerms
    operation: Operation | None  # the version to build on
    policy: Policy
    ask_approval: bool  # first ask the tool whether this call needs a person
    unless_lookalike: bool
    doubt: Rewind | None = None  # once the call is allowed, record that it may have been made before, and enter nothing


@dataclass(frozen=True, slots=True)
class Replay:
    """Answer from an operation that another call carried out."""

    call: Call
    tool: ToolTerms
    operation: Operation


@dataclass(frozen=True, slots=True)
class Reconcile:
    call: Call
    tool: ToolTerms
    operation: Operation


@dataclass(frozen=True, slots=True)
class CollectChild:
    """Take in what a child task that has ended used."""

    call: Call


@dataclass(frozen=True, slots=True)
class ListUndos:
    """Make a call for each thing that today's tools can undo in the task that this one is about."""


@dataclass(frozen=True, slots=True)
class SendRequest:
    pass


@dataclass(frozen=True, slots=True)
class Fetch:
    """Ask for a background response by its stored id."""

    response_id: str
    cancel: bool = False


@dataclass(frozen=True, slots=True)
class Collect:
    """Take the request's result, if its job has brought one."""

    request: RequestSent


@dataclass(frozen=True, slots=True)
class Validate:
    text: str


@dataclass(frozen=True, slots=True)
class Join:
    """Something of this task's is running: go on when it ends."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Go on at `until`, or when `operation` changes."""

    reason: WaitReason
    until: float | None = None
    call: Call | None = None
    operation: Operation | None = None

    @property
    def may_take_days(self) -> bool:
        return self.reason in (WaitReason.DELIVERY, WaitReason.SLEEP, WaitReason.CHILD)


@dataclass(frozen=True, slots=True)
class Block:
    """Go on when a person decides, at `until` or `deadline`, or when `operation` changes."""

    reason: BlockReason
    message: str
    call: Call | None = None
    operation: Operation | None = None
    until: float | None = None
    deadline: float | None = None  # the task's, if it then fails with no need of an answer


@dataclass(frozen=True, slots=True)
class Done:
    pass


CallAction = Write | Look | Plan | Attempt | Replay | Reconcile | CollectChild | Join | Wait | Block
Action = CallAction | SendRequest | Fetch | Collect | Validate | ListUndos | Done


@dataclass(slots=True)
class Observed:
    """What a task's steps cannot say. A resume starts with today's tools and nothing else."""

    # By name, and by the name that each records its operations under.
    tools: Mapping[str, ToolTerms]
    paused_until: Mapping[str, float] = field(default_factory=dict)  # by tool
    client_pause: Pause | None = None
    careful: Rewind | None = None
    running: set[str] = field(default_factory=set)  # call ids
    requesting: bool = False
    awaits_job: bool = False  # `Collect` found no result
    next_fetch_at: float = 0.0
    # What `Look` found, by the id looked for.
    operations: dict[str, Operation | None] = field(default_factory=dict)
    lookalikes: dict[str, Operation | None] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)  # those that another task was given, as an undo found them
    # What `Plan` found, by call id: why the arguments no longer fit the tool, or None if they do.
    misfits: dict[str, str | None] = field(default_factory=dict)
    # Also by call id, if its key function reads an id: the key that it would have had as each call in `left_unknown`.
    keys_elsewhere: dict[str, dict[str, Any]] = field(default_factory=dict)
    just_planned: set[str] = field(default_factory=set)  # call ids whose operation nobody has tried to start yet
    # What asking the tool found, by call id: why it needs approval.
    needs_approval: dict[str, str] = field(default_factory=dict)

    def tool_for(self, call: Call) -> ToolTerms | None:
        recorded_as = call.plan and call.plan.recorded_as
        return self.tools.get(call.tool) or self.tools.get(recorded_as or "")
