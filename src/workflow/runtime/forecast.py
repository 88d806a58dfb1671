"""Says where a task stopped and what a resume would do next, by asking `decide` and doing nothing."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from math import ceil

from workflow.core.codes import BlockReason, Resumed, Status
from workflow.core.text import Json
from workflow.definition.agent import Agent
from workflow.ledger.operation import Operation
from workflow.log.steps import Kind, Step
from workflow.loop import actions
from workflow.loop.decide import decide
from workflow.loop.fold import apply
from workflow.loop.recovery import MAX_UNANSWERED_ASKS
from workflow.loop.state import State
from workflow.loop.task import Task
from workflow.runtime.driving.calls import tool_for
from workflow.store.tasks import Log

_CallWork = actions.Plan | actions.Attempt | actions.Replay | actions.Reconcile


@dataclass(frozen=True, slots=True)
class Forecast:
    id: str
    status: Status
    stopped_at: str
    next: str

    def to_json(self) -> Json:
        return asdict(self)


def is_unblocked_by(agent: Agent, state: State, look: Callable[[str], Operation | None], now: float) -> bool:
    """Whether a blocked task now has what it lacked: its tool, a reconciler, or the end of an attempt that hung."""
    halt = state.halt
    call = state.open_calls.get(halt.call_id or "") if halt else None
    if halt is None or call is None or (tool := agent.tools.get(call.tool)) is None:
        return False
    fits = call.policy is None or not isinstance(tool_for(tool, call), actions.Block)
    if halt.code == BlockReason.OUTCOME_UNKNOWN:
        if not fits or tool.reconcile is None or call.unanswered_asks >= MAX_UNANSWERED_ASKS:
            return False
        hung = look(call.operation_id or "") if call.asked_too_early else None
        return hung is None or hung.is_quiet(now)
    return halt.code == BlockReason.TOOL_CHANGED and fits


def forecast(
    log: Log, agent: Agent | None, look: Callable[[str], Operation | None], now: float, *, held: bool
) -> Forecast:
    state, status = log.state(), Status(log.row.status)
    last = next(step for step in reversed(log.steps) if step.kind not in (Kind.RESUMED, Kind.RELEASED, Kind.ISOLATED))
    stopped_at = " ".join(filter(None, [f"step {last.seq}:", last.kind, last.name, last.code or last.status]))
    blocked = Task.of(state, status).blocked
    operation = look(log.row.operation_id) if log.row.operation_id else None
    woken = operation is not None and operation.version != log.row.operation_version
    if held:
        coming = "nothing: a live worker holds it"
    elif blocked and not woken and not (agent and is_unblocked_by(agent, state, look, now)):
        coming = f"stay blocked ({blocked.reason}) until: {blocked.command}"
    else:
        coming = _next(state, agent, look, now)
    return Forecast(state.task_id, status, stopped_at, coming)


def _next(state: State, agent: Agent | None, look: Callable[[str], Operation | None], now: float) -> str:
    seen = actions.Observed()
    if state.status is Status.RUNNING:
        _pretend(state, Step(Kind.RESUMED, status=Resumed.CRASH), now)
    while True:
        action = decide(state, now, seen)
        if (
            isinstance(action, actions.Attempt)
            and (wanted := action.call.operation_id)
            and wanted not in seen.operations
        ):
            action = actions.Look(wanted)
        if isinstance(action, actions.Look):
            seen.operations[action.operation_id] = look(action.operation_id)
        elif isinstance(action, actions.Write):
            for step in action.steps:
                _pretend(state, step, now)
            if action.operation:
                seen.operations[action.operation.id] = action.operation
        else:
            return _describe(action, state, agent, now)


def _pretend(state: State, step: Step, now: float) -> None:
    step.seq, step.at = state.seq + 1, now
    apply(state, step)


def _in_todays_code(action: _CallWork, agent: Agent) -> str | None:
    """What happens instead, because of how the tool is declared now. It quotes no argument: one may be sensitive."""
    call, tool = action.call, agent.tools.get(action.call.tool)
    if tool is None:
        if call.policy is None and call.step.fact("undeclared"):
            return "tell the model that it called a tool that does not exist"
        return f"block (tool_changed): the agent no longer has the tool {call.tool}"
    if isinstance(action, actions.Reconcile) and tool.reconcile is None:
        return f"block (outcome_unknown): {tool.name} may have taken effect, and has no reconciler"
    if call.policy is not None and isinstance(tool_for(tool, call), actions.Block):
        return f"block (tool_changed): the stored call no longer fits the effect or the parameters of {tool.name}"
    if tool.approval and call.approved is None and not call.attempt and not isinstance(action, actions.Replay):
        return f"check the call of {tool.name}, and block (approval) if it needs a person"
    return None


def _describe(action: actions.Action, state: State, agent: Agent | None, now: float) -> str:
    if agent and isinstance(action, _CallWork) and (instead := _in_todays_code(action, agent)):
        return instead
    match action:
        case actions.Plan(call):
            return f"check the call of {call.tool}, and run it unless its operation is already done"
        case actions.Attempt(call) if call.in_doubt:
            return f"run {call.tool} again under the same idempotency key"
        case actions.Attempt(call):
            return f"run {call.tool}{' again' if call.attempt else ''}"
        case actions.Replay(call):
            return f"answer the call of {call.tool} from its stored operation"
        case actions.Reconcile(call):
            otherwise = "" if agent else ", or block if it has none"
            return f"ask the reconciler whether {call.tool} took effect{otherwise}"
        case actions.SendRequest():
            return f"send the request for turn {state.turn + 1}"
        case actions.Fetch(response_id, cancel):
            return f"{'cancel' if cancel else 'fetch'} the background response {response_id}"
        case actions.Validate():
            return "check the stored answer"
        case actions.Wait(reason, until) if until:
            return f"wait {ceil(until - now)} s ({reason})"
        case actions.Wait(operation=Operation() as other):
            return f"wait for another task's operation: {other.id} of task {other.task_id} is {other.status}"
        case actions.Block(reason, message):
            return f"block ({reason}): {message}"
    return f"nothing: it ends as {state.status}"
