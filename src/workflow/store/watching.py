"""What is new in many tasks, in two statements however many they are."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from sqlalchemy import Connection, TextClause, text

from workflow.common.text import dumps
from workflow.database import bulk
from workflow.log.codec import StepRow, decode
from workflow.log.steps import Step


class News(NamedTuple):
    last_seq: int | None  # None if there is no such task
    has_ended: bool
    steps: list[Step]


def read_news(connection: Connection, known: Mapping[str, int]) -> dict[str, News]:
    """For each task that has ended, or is not at the step that is known of it."""
    moved, new_steps = _statements(connection.dialect.name)
    asked = [{"id": task_id, "known": seq} for task_id, seq in known.items()]
    found = {
        task_id: News(last_seq, finished_at is not None, [])
        for task_id, last_seq, finished_at in connection.execute(moved, {"rows": dumps(asked)}).all()
    }
    if asked := [{"id": id, "known": known[id], "through": news.last_seq} for id, news in found.items()]:
        for row in sorted(connection.execute(new_steps, {"rows": dumps(asked)}).all(), key=lambda row: row.seq):
            found[row[0]].steps.append(decode(StepRow._make(row[1:])))
    return found


@cache
def _statements(dialect: str) -> tuple[TextClause, TextClause]:
    asked = bulk.rows(dialect, {"id": "TEXT", "known": "INTEGER", "through": "INTEGER"})
    moved = f"""
        SELECT r.id, t.last_seq, t.finished_at FROM {asked} LEFT JOIN workflow_tasks t ON t.id = r.id
        WHERE t.id IS NULL OR t.last_seq <> r.known OR t.finished_at IS NOT NULL
    """
    new_steps = f"""
        SELECT s.task_id, {", ".join(f's."{name}"' for name in StepRow._fields)} FROM {asked}
        CROSS JOIN workflow_steps s WHERE s.task_id = r.id AND s.seq > r.known AND s.seq <= r.through
    """
    return text(moved), text(new_steps)
