"""The rules for a call that a child task carries out. Nothing here does I/O.

The call's operation is pending from the commit that stores the child until the commit that ends it. The child's id
follows from that operation, so a crash never makes a second.
"""

from dataclasses import dataclass, replace
from math import inf

from workflow.common.clock import Moment
from workflow.common.codes import BlockReason, CallError, Ending, Failure, Role, WaitReason
from workflow.ledger.identity import started_id
from workflow.ledger.operation import PENDING
from workflow.ledger.policy import Effect
from workflow.log.steps import Limits
from workflow.loop import outcomes, pending
from workflow.loop.actions import Attempt, Block, CallAction, FeatureAction, Observed, Wait
from workflow.loop.calls import decide_call
from workflow.loop.state import Call, Consent, Phase, State
from workflow.loop.turns import seconds_left
from workflow.responses.replies import TRANSIENT_API_CODES
from workflow.runtime.planning import Binding, Planning

# Bounds what one task can set going. A larger job is a batch.
MAX_CHILDREN = 1000
# A child's share of a budget that is all but spent.
_LEAST_DOLLARS, _LEAST_SECONDS = 1e-9, 0.001


def share_of(parent: State, own: Limits, siblings: int, now: float) -> Limits:
    """A child's limits. Children that run side by side divide what is left of their parent's budgets."""
    limits = parent.limits
    if limits.token_budget is not None:
        left = limits.token_budget - (parent.input_tokens + parent.output_tokens - parent.tokens_before)
        own = own._replace(token_budget=min(max(left // siblings, 1), own.token_budget or limits.token_budget))
    if limits.cost_budget is not None:
        dollars = max((limits.cost_budget - (parent.cost - parent.cost_before)) / siblings, _LEAST_DOLLARS)
        own = own._replace(cost_budget=min(dollars, own.cost_budget or dollars))
    if limits.deadline is not None:
        seconds = max((parent.started_at or now) + limits.deadline - now, _LEAST_SECONDS)
        own = own._replace(deadline=min(seconds, own.deadline or seconds))
    return own


@dataclass(frozen=True, slots=True)
class StartChild(FeatureAction):
    attempt: Attempt

    def describe(self) -> str:
        return f"start a child task of {self.attempt.call.tool}"


@dataclass(frozen=True, slots=True)
class CollectChild(FeatureAction):
    """Take in what a child task that has ended used."""

    call: Call

    follows_a_commit = False  # it reads only the child, and a task may collect a thousand

    def describe(self) -> str:
        return f"take in the outcome of the child task of {self.call.tool}"


def task_id_for(call: Call) -> str:
    """The id of the task that carries the call out. For a call that undoes a child, that task is an undo."""
    return started_id(Role.UNDO if call.step.undoes else Role.CHILD, call.operation_id)


def mark_child(planning: Planning, binding: Binding) -> Binding | None:
    """A binder, which notes in the plan that a task carries the call out."""
    return binding._replace(stored={**binding.stored, "child": True}) if planning.tool.child else None


def hold_second_child(state: State, attempt: Attempt, now: Moment, observed: Observed) -> Block | None:
    """A call rule, which asks a person before a child is started again whose code had acted on an error.

    The new child would be given the first one's effects as standing, though the first may have reversed them.
    """
    call = attempt.call
    if not (attempt.tool.is_child and state.failed_children) or call.step.undoes or call.consent is Consent.APPROVED:
        return None
    for first in state.calls.values():
        ended = first.child_ended
        is_in_doubt = ended and ended.acted_on_error and ended.seq < call.step.seq and not first.has_succeeded
        if ended and is_in_doubt and (first.tool, first.values) == (call.tool, call.values):
            message = (
                f"The child task {ended.child} had these arguments, and did not complete. It made a side effect after "
                "an error, which may have reversed or replaced another. A new child would not know of that."
            )
            return Block(BlockReason.APPROVAL, message, call)
    return None


def start_instead(state: State, attempt: Attempt, now: Moment, observed: Observed) -> CallAction | None:
    if not attempt.tool.is_child or attempt.call.step.undoes:
        return None
    calls = state.calls.values()
    if len(calls) > MAX_CHILDREN and sum(call.is_child and call.attempt > 0 for call in calls) >= MAX_CHILDREN:
        message = f"A task may start {MAX_CHILDREN} others."
        return outcomes.refusal(state, attempt.call, CallError.TOO_MANY_CHILDREN, message)
    return replace(attempt, instead=StartChild(attempt))


def await_child(state: State, call: Call, now: Moment, observed: Observed) -> Wait | CollectChild | None:
    if not (call.plan and call.plan.child and call.in_doubt):
        return None
    if (operation := observed.operations.get(call.operation_id or "")) is None:
        return None
    if not (operation.unsettled and operation.belongs_to(state.task_id, call.call_id)):
        return None if call.child_ended else CollectChild(call)
    if operation.status is not PENDING or pending.has_error(operation):
        return None
    # The last to start is likely to be the last to end.
    return Wait(WaitReason.CHILD, None, call, operation, -call.step.seq, f"its child {task_id_for(call)}")


def block_in_an_outage(state: State, ending: Ending, now: Moment, observed: Observed) -> Block | None:
    """Blocks a child whose model is down, and so holds its parent. Once failed, it could not be retried."""
    is_down = ending.code == Failure.MODEL_UNAVAILABLE or (
        ending.code == Failure.RESPONSE_FAILED and state.last_api_code in TRANSIENT_API_CODES
    )
    if state.role is not Role.CHILD or not is_down or state.ended_by_tool or (left := seconds_left(state, now.at)) <= 0:
        return None
    message = f"Its model did not answer, and its parent waits for it. {ending.message}"
    return Block(BlockReason.MODEL_DOWN, message, deadline=now.at + left if left < inf else None)


def give_up_side_effects(state: State, ending: Ending, now: Moment, observed: Observed) -> CallAction | None:
    """Gives an error to each side effect that a failing child has not carried out, which lists it as left undone.

    Any other task keeps such calls open for a retry. A child has no retry, and its parent may well complete.
    """
    if state.role is not Role.CHILD or state.ended_by_tool:
        return None
    for call in state.open_calls.values():
        tool = observed.tool_for(call)
        if call.hosted or call.consent is Consent.DENIED or (tool and tool.is_child):
            continue
        if call.plan and call.operation_id:
            message = "Its task failed before this was carried out."
            return outcomes.refusal(state, call, CallError.TOOL_EXECUTION_FAILED, message)
        if call.phase is Phase.NEW and tool and tool.policy.effect is not Effect.READ:
            # Its plan names the operation, by which another task can do the work.
            action = decide_call(state, call, now, observed)
            if not isinstance(action, Block | Wait):
                return action
    return None


def runs_side_by_side(state: State, call: Call) -> bool:
    """Children that the model asks for together do. An undo takes them one at a time, the newest first."""
    return call.is_child and not call.step.undoes
