"""One operation's story: every task and call that touched it. It reads only the views, which are masked."""

from dataclasses import dataclass

from sqlalchemy import Connection, text

from workflow.audit.overview import EXCERPT_CHARS, read_trace
from workflow.audit.queries import plain_row
from workflow.common.errors import NotFound
from workflow.common.text import Json


def _cut(column: str) -> str:
    return f"substr({column}, 1, {EXCERPT_CHARS + 1}) AS {column}"


_OPERATION = f"""
    SELECT tool, {_cut("key")}, tenant, effect, status, attempts, settled_by, started_at, settled_at, task_id,
      {_cut("result")}
    FROM workflow_audit_operations WHERE operation_id = :id"""
_COUNT = "SELECT count(*) AS calls FROM workflow_audit_calls WHERE operation_id = :id"
_CALLS = f"""
    SELECT c.task_id, t.status AS task_status, call_id, tool, called_at, ok, c.error_code, replayed,
      {_cut("arguments")}, {_cut("output")}
    FROM workflow_audit_calls c JOIN workflow_audit_tasks t ON t.task_id = c.task_id
    WHERE operation_id = :id ORDER BY called_at, c.task_id, call_id LIMIT :size OFFSET :skipped"""
_ATTEMPTS = """
    SELECT task_id, call_id, attempt, worker, outcome, error_code, started_at, seconds
    FROM workflow_audit_attempts WHERE operation_id = :id ORDER BY attempt DESC LIMIT :size"""
_DECISIONS = f"""
    SELECT at, actor, action, verdict, {_cut("reason")} FROM workflow_audit_decisions WHERE operation_id = :id
    UNION ALL
    SELECT at, worker, 'late success', CASE WHEN contradicts THEN 'contradiction' END, NULL
    FROM workflow_audit_late_results WHERE operation_id = :id
    ORDER BY at DESC LIMIT :size"""


@dataclass(frozen=True, slots=True)
class Touches:
    operation: Json | None  # None if calls have named it, and none has started it
    call_count: int
    calls: list[Json]  # one page
    attempts: list[Json]  # the latest, as many as a page holds
    decisions: list[Json]  # likewise, with late results


def read_touches(connection: Connection, operation_id: str, size: int, skipped: int) -> Touches:
    def rows(query: str) -> list[Json]:
        values = {"id": operation_id, "size": size, "skipped": skipped}
        return [plain_row(row) for row in connection.execute(text(query), values).mappings().all()]

    operation, count, decisions = next(iter(rows(_OPERATION)), None), rows(_COUNT)[0]["calls"], rows(_DECISIONS)
    if operation is None and not count and not decisions:
        raise NotFound(f"There is no operation {operation_id}. Search for it, or for its key.")
    attempts = [
        row | {"trace": read_trace(connection, row["task_id"], row["call_id"], row["attempt"])}
        for row in rows(_ATTEMPTS)
    ]
    return Touches(operation, count, rows(_CALLS), attempts[::-1], decisions[::-1])
