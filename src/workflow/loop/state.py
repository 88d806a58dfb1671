"""What a task's steps add up to."""

from dataclasses import dataclass, field
from typing import NamedTuple

from workflow.core.codes import Status
from workflow.core.text import Json
from workflow.ledger.policy import Limits, Policy
from workflow.log.steps import Step
from workflow.responses.history import History


class Ending(NamedTuple):
    code: str
    message: str


@dataclass(slots=True)
class Call:
    step: Step
    call_id: str
    tool: str
    detached: bool = False
    hosted: bool = False  # an MCP approval request: the server runs it
    plan: Step | None = None
    policy: Policy | None = None
    operation_id: str | None = None
    approved: bool | None = None
    attempt: int = 0  # the latest
    attempt_open: bool = False  # started, and not recorded as finished
    in_doubt: bool = False  # some attempt may have had its effect
    failures: int = 0  # a crash is not one
    first_attempt: int = 0  # names the idempotency key
    first_started_at: float = 0.0
    not_before: float = 0.0
    rerun_refused: bool = False
    unanswered_asks: int = 0
    asked_too_early: bool = False
    output: Step | None = None

    @property
    def arguments(self) -> str:
        """As the model sent them."""
        return (self.step.value() if self.step.status == "malformed" else self.step.content) or ""


@dataclass(slots=True)
class State:
    task_id: str
    seq: int = 0
    status: Status = Status.QUEUED
    agent: str = ""
    tenant: str | None = None
    submission: Json = field(default_factory=dict)
    limits: Limits = field(default=Limits(0, 0))
    names_calls: bool = False  # envelopes carry their call_id
    sensitive: dict[str, list[str]] = field(default_factory=dict)
    history: History = field(default_factory=History)
    calls: dict[str, Call] = field(default_factory=dict)
    open_calls: dict[str, Call] = field(default_factory=dict)
    inherited_call_ids: frozenset[str] = frozenset()
    side_effects_closed: bool = False

    turn: int = 0  # usable responses so far
    request: Step | None = None  # sent, and neither answered nor failed
    response_id: str | None = None  # of that request, once seen
    request_attempt: int = 0
    request_failures: int = 0
    request_not_before: float = 0.0
    rebuilt_history: bool = False  # in this turn
    hosted_doubt: str | None = None  # the operation of a request that may have run a hosted write
    hosted_needs_approval: bool = False
    last_api_code: str | None = None
    responses: list[Step] = field(default_factory=list)  # the usable ones
    input_tokens: int = 0
    output_tokens: int = 0
    tool_errors: int = 0

    # Where the present allowance began: at the start, or at the last retry.
    turns_before: int = 0
    tokens_before: int = 0
    started_at: float | None = None
    repairs: int = 0

    answer_text: str | None = None  # not yet validated
    ending: Ending | None = None
    halt: Step | None = None  # the step that parked, released or ended the task
    created_at: float = 0.0

    crashes: int = 0  # since the last progress
    isolated: bool = False
    crashes_alone: int = 0
