"""Finds the work that tasks have left undone. The view `workflow_audit_effects_failed` says what that is.

A task answers for itself, for every other task of its row in a batch, and for the children of those at any depth.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from sqlalchemy import Boolean, ColumnElement, Connection, bindparam, column, func, literal_column, select, table, text

from workflow.common.paging import in_pages
from workflow.database.snapshots import without_jit
from workflow.loop.task import FailedEffect

_PAGE = 200
_COLUMNS = ("task_id", "call_id", "tool", "key", "operation_id", "error_code", "message", "seq", "at")
_VIEW = table("workflow_audit_effects_failed", *map(column, _COLUMNS))
_ConditionsOn = Callable[[ColumnElement[str]], list[ColumnElement[bool]]]


def _with_failures(owners: str) -> str:
    """SQL for the `owner` and the `id` of each task with work left undone that one of the `owners` answers for.

    Each subquery gives one value, so that no planner reads the whole of a table or of the view to join it.
    """
    return f"""
        WITH RECURSIVE family (owner, id, tool_errors) AS (
            SELECT a.id, m.id, m.tool_errors FROM workflow_tasks a JOIN workflow_tasks m
                ON m.id = COALESCE(a.redo_of, a.id) OR m.redo_of = COALESCE(a.redo_of, a.id)
            WHERE {owners}
            UNION ALL
            SELECT family.owner, c.id, c.tool_errors
            FROM family JOIN workflow_tasks c ON c.caller_id = family.id AND c.role = 'child')
        SELECT owner, id FROM family WHERE CASE WHEN tool_errors > 0 THEN
            (SELECT 1 FROM {_VIEW.name} v WHERE v.task_id = family.id LIMIT 1) END = 1"""


_OF_OWNERS = text(_with_failures("a.id IN :ids")).bindparams(bindparam("ids", expanding=True))
# A condition for a query on the tasks' table.
HAS_EFFECTS_FAILED = literal_column(f"EXISTS ({_with_failures('a.id = workflow_tasks.id')})", Boolean)
# The same, for one query over the whole log: it reads the view once, and climbs from there.
IS_AMONG_EFFECTS_FAILED = literal_column(
    f"""workflow_tasks.id IN (
        WITH RECURSIVE line (id) AS (
            SELECT task_id FROM {_VIEW.name}
            UNION
            SELECT c.caller_id FROM line JOIN workflow_tasks c ON c.id = line.id AND c.role = 'child'),
        firsts (id) AS (SELECT (SELECT COALESCE(m.redo_of, m.id) FROM workflow_tasks m WHERE m.id = line.id) FROM line)
        SELECT id FROM firsts UNION ALL SELECT r.id FROM firsts JOIN workflow_tasks r ON r.redo_of = firsts.id)""",
    Boolean,
)


def read_effects_failed(connection: Connection, task_ids: Sequence[str]) -> dict[str, tuple[FailedEffect, ...]]:
    """By task, the work that it has left undone, the oldest failure first. Tasks with none are left out."""
    found: defaultdict[str, list[FailedEffect]] = defaultdict(list)
    owners: defaultdict[str, list[str]] = defaultdict(list)
    for ids in in_pages(dict.fromkeys(task_ids), _PAGE):
        for owner, id in connection.execute(_OF_OWNERS, {"ids": ids}).all():
            owners[id].append(owner)
    listed = select(_VIEW)
    rows = [
        row for ids in in_pages(owners, _PAGE) for row in connection.execute(listed.where(_VIEW.c.task_id.in_(ids)))
    ]
    for row in sorted(rows, key=lambda row: (row.at, row.task_id, row.seq)):
        for owner in owners[row.task_id]:
            call = row.task_id, row.call_id, row.tool, row.key, row.operation_id
            found[owner].append(FailedEffect(*call, row.error_code, row.message or ""))
    return {owner: tuple(effects) for owner, effects in found.items()}


def count_effects_failed(connection: Connection, conditions_on: _ConditionsOn) -> int:
    """`conditions_on` is that of the `TaskQuery` whose tasks count."""
    counted = select(func.count()).select_from(_VIEW).where(*conditions_on(_VIEW.c.task_id))
    with without_jit(connection):
        return connection.execute(counted).scalar_one()
