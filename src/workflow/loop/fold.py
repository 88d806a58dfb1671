"""`apply`: how each step changes a task's state.

It depends on nothing but its arguments. It updates the state in place, so that a fold is linear in the log, and it
tolerates erased content, so that an erased task still has its status and its counts.
"""

from collections.abc import Callable, Iterable

from workflow.core.codes import CUT_OFF, AttemptOutcome, Decision, Failure, NoReplyCause, Resumed, Status, Verdict
from workflow.ledger.policy import Effect, Limits, Policy
from workflow.log.steps import Kind, Step
from workflow.loop.recovery import RECOVERY, Recovery, backoff_seconds
from workflow.loop.state import Call, Ending, State
from workflow.responses.replies import answer_text

_STATUS_AFTER = {
    Kind.SUBMITTED: Status.QUEUED,
    Kind.RELEASED: Status.QUEUED,
    Kind.WAITING: Status.WAITING,
    Kind.BLOCKED: Status.BLOCKED,
    Kind.COMPLETED: Status.COMPLETED,
    Kind.FAILED: Status.FAILED,
}
# The steps that open the very action an isolated task is being watched for.
_KEEPS_ISOLATION = (Kind.TOOL_PLANNED, Kind.TOOL_STARTED, Kind.REQUEST, Kind.RESPONSE_STARTED)


def fold(task_id: str, steps: Iterable[Step], parent: State | None = None) -> State:
    state = State(task_id)
    if parent:
        state.history = parent.history.inherited()
        state.inherited_call_ids = parent.inherited_call_ids | parent.calls.keys()
        # The parent's input goes out again, and with it whatever led to a hosted write that may have run.
        lost = parent.hosted_doubt or (parent.request and parent.request.operation_id)
        state.hosted_needs_approval = parent.hosted_needs_approval or bool(lost)
    for step in steps:
        apply(state, step)
    return state


def apply(state: State, step: Step) -> None:
    kind = step.kind
    state.seq = step.seq
    if state.status is not Status.CANCELLED:
        state.status = _STATUS_AFTER.get(kind, Status.RUNNING)
        state.halt = None if state.status is Status.RUNNING else step
    if handler := _HANDLERS.get(kind):
        handler(state, step)
    if kind not in _KEEPS_ISOLATION:
        state.isolated = kind is Kind.ISOLATED


def _progress(state: State) -> None:
    state.crashes = state.crashes_alone = 0


def _submitted(state: State, step: Step) -> None:
    state.agent, state.tenant, state.created_at = step.name or "", step.fact("tenant"), step.at
    state.limits = Limits(**step.fact("limits"))
    state.names_calls = step.fact("names_calls", False)
    state.sensitive = step.fact("sensitive", {})
    state.submission = step.value() or {}
    given = state.submission.get("input", [])
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        state.history.add(step.seq, item)


def _resumed(state: State, step: Step) -> None:
    if step.status == Resumed.CRASH:
        state.crashes += 1
        state.crashes_alone += state.isolated


def _conversation(state: State, step: Step) -> None:
    state.history.forget_server()
    state.history.conversation = step.fact("id")


def _request(state: State, step: Step) -> None:
    state.history.send(step.seq)
    state.request, state.response_id, state.request_attempt = step, None, step.attempt or 0
    if state.started_at is None:
        state.started_at = step.at


def _response_started(state: State, step: Step) -> None:
    state.response_id = step.response_id


def _request_ended(state: State, step: Step) -> None:
    state.request = state.response_id = None
    state.last_api_code = step.fact("api_code")
    state.request_not_before = step.fact("retry_at", 0.0)
    state.history.conversation_in_doubt = True
    if step.fact("in_doubt"):
        state.hosted_doubt = step.operation_id
    if step.code:
        state.ending = Ending(step.code, step.message or "")


def _request_failed(state: State, step: Step) -> None:
    _request_ended(state, step)
    if step.status in (NoReplyCause.TRANSIENT, NoReplyCause.DIVERGED):
        state.request_failures += 1
    if step.fact("rebuild"):
        state.history.forget_server()
        state.rebuilt_history = True


def _response(state: State, step: Step) -> None:
    sent = state.request.fact("fields", {}) if state.request else {}
    chained = state.request is not None and state.request.fact("history") == "chain"
    _request_ended(state, step)
    _progress(state)
    state.input_tokens += step.input_tokens or 0
    state.output_tokens += step.output_tokens or 0
    if step.fact("unusable"):
        state.request_failures += 1
        return
    state.turn += 1
    state.request_attempt = state.request_failures = 0
    state.rebuilt_history = False
    state.responses.append(step)
    output = (step.value() or {}).get("output", [])
    history = state.history
    history.receive(step.seq, output, calls_open=bool(state.open_calls or history.outbox))
    history.previous_response_id = step.response_id if chained else None
    history.conversation = sent.get("conversation")
    history.conversation_is_empty = history.conversation_in_doubt = False
    # An answer given while a detached call was open has not seen that call's result.
    state.answer_text = None if state.open_calls or history.outbox else answer_text(output)


def _call(state: State, step: Step) -> None:
    hosted = step.kind is Kind.MCP_APPROVAL_REQUEST
    call = Call(step, step.call_id or "", step.name or "", step.fact("detached", False), hosted)
    state.calls[call.call_id] = state.open_calls[call.call_id] = call
    state.answer_text = None


def _call_of(state: State, step: Step) -> Call:
    return state.calls[step.call_id or ""]


def _tool_planned(state: State, step: Step) -> None:
    call, fact = _call_of(state, step), step.fact
    call.plan, call.operation_id = step, step.operation_id
    call.policy = Policy(Effect(step.status or ""), fact("timeout"), fact("settle"), fact("attempts"), fact("window"))


def _tool_denied(state: State, step: Step) -> None:
    _call_of(state, step).rerun_refused = True


def _tool_started(state: State, step: Step) -> None:
    call = _call_of(state, step)
    call.attempt, call.attempt_open = step.attempt or 0, True
    call.unanswered_asks, call.asked_too_early = 0, False
    if not call.first_attempt:
        call.first_attempt, call.first_started_at = call.attempt, step.at


def _tool_finished(state: State, step: Step) -> None:
    call = _call_of(state, step)
    call.attempt_open = False
    if step.status in CUT_OFF and call.policy and RECOVERY[call.policy.effect] is not Recovery.RUN_AGAIN:
        call.in_doubt = True
    if step.status == AttemptOutcome.ERROR:
        call.rerun_refused = True
    elif step.status not in (AttemptOutcome.OK, AttemptOutcome.INTERRUPTED):
        call.failures += 1
        call.not_before = step.at + backoff_seconds(call.failures, call.call_id)
        _progress(state)


def _reconciled(state: State, step: Step) -> None:
    if step.call_id is None:
        _hosted_request_settled(state, step)
        return
    call = _call_of(state, step)
    if step.status == Verdict.TOO_EARLY:
        call.asked_too_early = True
    elif step.status == Verdict.NO_ANSWER:
        call.unanswered_asks += 1
        call.not_before = step.at + backoff_seconds(call.unanswered_asks, call.call_id)
    else:
        call.in_doubt = call.rerun_refused = False
        if step.fact("by_operator"):
            call.failures = 0


def _hosted_request_settled(state: State, step: Step) -> None:
    state.hosted_doubt = None
    if step.status == Verdict.NOT_APPLIED:
        return
    # The request goes again, but with nothing in it that lets the server act without a person.
    state.hosted_needs_approval = True
    state.history.forget_server()
    happened = f"were carried out, with this result: {step.content}" if step.status == Verdict.APPLIED else "failed"
    note = f"A reply was lost. An operator reports that the MCP calls in it {happened}. Do not make them again."
    for approval in state.history.pending_approvals():
        approval.update(approve=False, reason=note)
    state.history.add(step.seq, {"role": "developer", "content": note})


def _output(state: State, step: Step) -> None:
    call = state.open_calls.pop(step.call_id or "")
    call.output, call.in_doubt = step, False
    _progress(state)
    if call.hosted:
        item = dict(step.value() or {})
    else:
        item = {"type": "function_call_output", "call_id": call.call_id, "output": step.content}
        state.tool_errors += step.status == "error"
    state.history.add(call.step.seq, item)
    if step.fact("ends_task"):
        state.ending = Ending(step.code or "", step.message or "")


def _validation(state: State, step: Step) -> None:
    state.answer_text = None
    _progress(state)
    if step.status == "ok":
        return
    state.side_effects_closed = True
    state.repairs += 1
    problem = (step.value() or {}).get("problem")
    repair = f"Your answer was rejected: {problem}\nAnswer again, corrected. Start no new side effect."
    state.history.add(step.seq, {"role": "user", "content": repair})
    if state.repairs > state.limits.max_repairs:
        state.ending = Ending(Failure.INVALID_ANSWER, step.message or "")


def _decision(state: State, step: Step) -> None:
    state.halt = step
    state.status = Status.CANCELLED if step.name == Decision.CANCEL else Status.QUEUED
    if step.name in (Decision.APPROVE, Decision.DENY):
        _call_of(state, step).approved = step.name == Decision.APPROVE
    elif step.name == Decision.RETRY:
        _retry(state)


def _retry(state: State) -> None:
    if state.last_api_code == "invalid_encrypted_content":
        state.history.drop_encrypted()
    elif state.last_api_code == "context_length_exceeded":
        state.history.truncate = True
    state.ending = state.started_at = None
    state.turns_before, state.tokens_before = state.turn, state.input_tokens + state.output_tokens
    state.repairs = state.request_failures = 0
    state.rebuilt_history = False
    _progress(state)
    for call in state.open_calls.values():
        call.unanswered_asks, call.failures, call.rerun_refused = 0, 0, False


_HANDLERS: dict[Kind, Callable[[State, Step], None]] = {
    Kind.SUBMITTED: _submitted,
    Kind.RESUMED: _resumed,
    Kind.CONVERSATION: _conversation,
    Kind.REQUEST: _request,
    Kind.RESPONSE_STARTED: _response_started,
    Kind.RESPONSE: _response,
    Kind.REQUEST_FAILED: _request_failed,
    Kind.FUNCTION_CALL: _call,
    Kind.MCP_APPROVAL_REQUEST: _call,
    Kind.MCP_APPROVAL_RESPONSE: _output,
    Kind.TOOL_PLANNED: _tool_planned,
    Kind.TOOL_DENIED: _tool_denied,
    Kind.TOOL_STARTED: _tool_started,
    Kind.TOOL_FINISHED: _tool_finished,
    Kind.RECONCILED: _reconciled,
    Kind.FUNCTION_CALL_OUTPUT: _output,
    Kind.VALIDATION: _validation,
    Kind.DECISION: _decision,
}
