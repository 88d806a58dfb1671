"""What `decide` can ask for, and what it must be told beyond the steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from workflow.core.codes import BlockReason, WaitReason
from workflow.ledger.operation import Operation
from workflow.log.steps import Step
from workflow.loop.state import Call


@dataclass(frozen=True, slots=True)
class Write:
    """Append these steps, and store the operation's next version with them or not at all."""

    steps: Sequence[Step]
    operation: Operation | None = None


@dataclass(frozen=True, slots=True)
class Look:
    operation_id: str


@dataclass(frozen=True, slots=True)
class Plan:
    """Validate the arguments and derive the operation."""

    call: Call


@dataclass(frozen=True, slots=True)
class Attempt:
    call: Call
    operation: Operation | None  # the version to build on


@dataclass(frozen=True, slots=True)
class Replay:
    """Answer from an operation that another call carried out."""

    call: Call
    operation: Operation


@dataclass(frozen=True, slots=True)
class Reconcile:
    call: Call
    operation: Operation


@dataclass(frozen=True, slots=True)
class SendRequest:
    pass


@dataclass(frozen=True, slots=True)
class Fetch:
    """Ask for a background response by its stored id."""

    response_id: str
    cancel: bool = False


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


@dataclass(frozen=True, slots=True)
class Block:
    reason: BlockReason
    message: str
    call: Call | None = None
    operation: Operation | None = None


@dataclass(frozen=True, slots=True)
class Done:
    pass


CallAction = Write | Look | Plan | Attempt | Replay | Reconcile | Join | Wait | Block
Action = CallAction | SendRequest | Fetch | Validate | Done


@dataclass(slots=True)
class Observed:
    """What a driver knows that the task's steps cannot say. A resume starts with none of it."""

    running: set[str] = field(default_factory=set)  # call ids
    requesting: bool = False
    operations: dict[str, Operation | None] = field(default_factory=dict)
    # What today's code says stands in a call's way, such as a missing reconciler or an approval.
    obstacles: dict[str, Wait | Block] = field(default_factory=dict)
    next_fetch_at: float = 0.0
