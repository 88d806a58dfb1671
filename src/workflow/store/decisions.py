"""Operators' decisions. Each reads and writes under the row's lock, so of two at once, one is refused."""

from dataclasses import dataclass
from math import ceil

from sqlalchemy import Connection

from workflow.core.codes import FINISHED, AttemptOutcome, BlockReason, Decision, Status, Verdict
from workflow.core.errors import DecisionRefused, NotFound
from workflow.core.text import Json, loads
from workflow.database.tables import events
from workflow.ledger.operation import Operation, OperationStatus
from workflow.ledger.policy import Effect
from workflow.ledger.storage import RESOLVE, lock_operation, store_operation
from workflow.log.masking import Masker
from workflow.log.steps import Kind, Step
from workflow.loop.decide import background_response
from workflow.loop.outcomes import unsuccessful
from workflow.loop.state import Call, State
from workflow.store import claims
from workflow.store.appends import Append, Release, append_all
from workflow.store.tasks import TaskRow, lock_row, read_logs


@dataclass(frozen=True, slots=True)
class Author:
    by: str
    reason: str | None
    at: float

    def event(self, action: str) -> Json:
        return {"at": self.at, "actor": self.by, "action": action, "message": self.reason}


def decide_on_task(
    connection: Connection, task_id: str, decision: Decision, call_id: str | None, author: Author
) -> None:
    row = lock_row(connection, task_id)
    if row is None:
        raise NotFound(f"There is no task {task_id}. See: workflow list")
    state = read_logs(connection, [row])[0].state()
    step = Step(Kind.DECISION, row.last_seq + 1, author.at, author.by, name=decision, message=author.reason)
    park = Release(Status.QUEUED, due_at=row.created_at)
    changes: list[Operation] = []
    if decision is Decision.CANCEL:
        park, changes = _cancel(connection, row, state, step)
    elif decision is Decision.RETRY:
        check_retry(row)
    else:
        call = _awaiting_approval(row, state, call_id)
        step.call_id, step.operation_id = call.call_id, call.operation_id
    append_all(connection, [Append(row.id, row.token, row.last_seq, [step], row.tool_errors, changes, park=park)])
    claims.notify(connection)


def resolve(
    connection: Connection, operation_id: str, verdict: Verdict, result: str | None, author: Author
) -> Operation:
    now, by = author.at, f"operator:{author.by}"
    operation = lock_operation(connection, operation_id, now)
    if operation is None:
        raise NotFound(f"There is no operation {operation_id}. See: workflow list --status blocked")
    check_resolvable(operation, verdict, result, now)
    masked = None
    if verdict is Verdict.APPLIED:
        masker = Masker({operation.tool: loads(operation.sensitive or "[]")})
        masked = masker.result(operation.tool, result) if masker and result else None
        settled = operation.succeeded(now, by, result=result, masked_result=masked)
    else:
        settled = operation.failed(now, by)
    store_operation(connection, settled)
    event = author.event(RESOLVE) | {"task_id": operation.task_id, "operation_id": operation.id}
    event |= {"attempt": operation.attempt, "status": verdict.value, "content": result, "masked": masked}
    connection.execute(events.insert().values(event))
    claims.wake(connection, operation.id)
    return settled


def check_resolvable(operation: Operation, verdict: Verdict, result: str | None, now: float) -> None:
    name = f"Operation {operation.id}"
    if result == "false":
        raise DecisionRefused(
            f"{name} would count as done, with false as its result. "
            "If it did not happen, say --not-applied or --failed. If it did, give a result such as {}."
        )
    if not operation.unsettled:
        raise DecisionRefused(
            f"{name} has already {operation.status} (settled by {operation.settled_by}). "
            f"See: workflow show {operation.id}"
        )
    if operation.effect is Effect.TRANSACTIONAL:
        raise DecisionRefused(f"{name} is transactional, so the log knows how it ended. Run: workflow resume")
    if operation.alive and (verdict is not Verdict.APPLIED or operation.status is OperationStatus.STARTED):
        raise DecisionRefused(f"{name} is still running in a live worker. Wait for it, or stop that worker.")
    if verdict is not Verdict.APPLIED and not operation.is_quiet(now):
        raise DecisionRefused(
            f"{name} may still reach the other side: its deadline and settle time have not passed. "
            f"In {ceil(operation.quiet_at - now)} s, check again whether it happened, then repeat this command."
        )


def check_cancel(task_id: str, status: str) -> None:
    if status in FINISHED:
        raise DecisionRefused(f"Task {task_id} is already {status}, so there is nothing to cancel.")


def check_retry(row: TaskRow) -> None:
    if row.erased_at is not None:
        raise DecisionRefused(f"Task {row.id} was erased, so there is nothing to continue. Submit a new task.")
    if row.status == Status.BLOCKED and row.code == BlockReason.APPROVAL:
        raise DecisionRefused(f"Task {row.id} needs approval, not a retry. Use: workflow approve, or: workflow deny")
    if row.status not in (Status.FAILED, Status.BLOCKED):
        raise DecisionRefused(f"Task {row.id} is {row.status}. Only a failed or blocked task can be retried.")


def _awaiting_approval(row: TaskRow, state: State, call_id: str | None) -> Call:
    if row.status != Status.BLOCKED or row.code != BlockReason.APPROVAL or state.halt is None:
        raise DecisionRefused(f"Task {row.id} is {row.status} and needs no approval. See: workflow show {row.id}")
    asked = state.halt.call_id
    call = state.open_calls.get(call_id or asked or "")
    if call is None or call.approved is not None or not (call.hosted or call.call_id == asked):
        raise DecisionRefused(
            f"Task {row.id} waits for approval of the call {asked}, not {call_id}. See: workflow show {row.id}"
        )
    return call


def _cancel(connection: Connection, row: TaskRow, state: State, step: Step) -> tuple[Release, list[Operation]]:
    check_cancel(row.id, row.status)
    in_flight = {call.operation_id: call for call in state.open_calls.values() if call.attempt_open}
    hosted = state.request.operation_id if state.request else None
    changes = []
    for operation_id in sorted(filter(None, [*in_flight, hosted])):
        operation = lock_operation(connection, operation_id, step.at)
        if operation and operation.task_id == row.id and operation.status is OperationStatus.STARTED:
            call = in_flight.get(operation_id)
            changes.append(
                unsuccessful(call, operation, AttemptOutcome.INTERRUPTED, step.at) if call else operation.unknown()
            )
    step.facts = {
        "model": "request_in_flight" if state.request else "idle",
        "calls": {call.call_id: _standing(call) for call in state.open_calls.values()},
    }
    # A background response goes on being paid for, so the task stays due until a worker has cancelled that too.
    due_at = row.created_at if background_response(state) else None
    return Release(Status.CANCELLED, due_at=due_at, finished_at=step.at), changes


def _standing(call: Call) -> str:
    if call.attempt_open:
        return "running"
    return "unknown" if call.in_doubt else "failed" if call.attempt else "not_started"
