"""One operation, with every call, attempt and decision that concerned it. All of it is masked and cut short."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, text

from workflow.audit.excerpts import EXCERPT_CHARS, read_trace
from workflow.audit.queries import plain_row
from workflow.common.text import Json

_READ_CHARS = EXCERPT_CHARS + 1
_OPERATION = f"""
    SELECT tool, substr(key, 1, {_READ_CHARS}) AS key, tenant, effect, status, attempts, settled_by, started_at,
      settled_at, task_id, substr(result, 1, {_READ_CHARS}) AS result,
      substr(final_arguments, 1, {_READ_CHARS}) AS arguments
    FROM workflow_audit_operations WHERE operation_id = :id"""
_CALLERS = """
    SELECT task_id, call_id FROM workflow_audit_calls WHERE operation_id = :id ORDER BY called_at, task_id, call_id"""
_CALLS = f"""
    SELECT c.task_id, t.status AS task_status, call_id, tool, called_at, ok, c.error_code, replayed,
      substr(final_arguments, 1, {_READ_CHARS}) AS arguments,
      CASE WHEN arguments <> final_arguments THEN substr(arguments, 1, {_READ_CHARS}) END AS asked,
      substr(output, 1, {_READ_CHARS}) AS output
    FROM workflow_audit_calls c JOIN workflow_audit_tasks t ON t.task_id = c.task_id
    WHERE operation_id = :id AND c.task_id IN :tasks ORDER BY called_at, c.task_id, call_id"""
_ATTEMPTS = """
    SELECT task_id, call_id, attempt, worker, outcome, error_code, started_at, seconds
    FROM workflow_audit_attempts WHERE operation_id = :id ORDER BY attempt DESC LIMIT :size"""
_DECISIONS = f"""
    SELECT task_id, at, actor, action, verdict, substr(reason, 1, {_READ_CHARS}) AS reason
    FROM workflow_audit_decisions WHERE operation_id = :id
    UNION ALL
    SELECT task_id, at, worker, 'late success', CASE WHEN contradicts THEN 'contradiction' END, NULL
    FROM workflow_audit_late_results WHERE operation_id = :id
    ORDER BY at DESC LIMIT :size"""


@dataclass(frozen=True, slots=True)
class OperationHistory:
    operation: Json | None  # None if calls have named it, and none has started it
    callers: list[tuple[str, str]]  # the task and the id of every call, the oldest first
    attempts: list[Json]  # the latest
    decisions: list[Json]  # likewise, with late results


def read_operation_history(connection: Connection, operation_id: str, size: int) -> OperationHistory:
    """The history, with at most `size` attempts and as many decisions. It is empty for an id that nothing has."""

    def rows(query: str) -> list[Json]:
        return [
            plain_row(row) for row in connection.execute(text(query), {"id": operation_id, "size": size}).mappings()
        ]

    attempts = [
        row | {"trace": read_trace(connection, row["task_id"], row["call_id"], row["attempt"])}
        for row in rows(_ATTEMPTS)
    ]
    callers = [(row["task_id"], row["call_id"]) for row in rows(_CALLERS)]
    return OperationHistory(next(iter(rows(_OPERATION)), None), callers, attempts[::-1], rows(_DECISIONS)[::-1])


def read_calls(connection: Connection, operation_id: str, callers: Sequence[tuple[str, str]]) -> list[Json]:
    """Some of the history's `callers`, each with its arguments and output."""
    query = text(_CALLS).bindparams(bindparam("tasks", [task_id for task_id, _ in callers], expanding=True))
    found = connection.execute(query, {"id": operation_id}).mappings().all() if callers else []
    return [plain_row(row) for row in found if (row["task_id"], row["call_id"]) in callers]
