"""Carries the text of a response that is still being written, from its worker to watchers in any process.

The rows are no part of the log. Nothing is decided by them, and their worker deletes them when the request ends.
A table is used, and not Postgres's NOTIFY, because it works on SQLite and through PgBouncer, and because a watcher that
comes late can still read the beginning.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from sqlalchemy import Connection, TextClause, select, text, tuple_

from workflow.common.text import dumps
from workflow.database import bulk
from workflow.database.tables import live_text, tasks
from workflow.log.codec import StepRow, decode
from workflow.log.steps import Step


class Piece(NamedTuple):
    task_id: str
    request_seq: int
    number: int  # from 0
    text: str


class OpenRequest(NamedTuple):
    task_id: str
    request_seq: int


def write_all(connection: Connection, changes: Sequence[Piece | OpenRequest]) -> list[None]:
    """Adds the pieces, and removes those of the requests, which have ended."""
    ended = {each for each in changes if isinstance(each, OpenRequest)}
    if pieces := [each._asdict() for each in changes if isinstance(each, Piece)]:
        bulk.add(connection, live_text, pieces)
    if ended:
        of_tasks = live_text.c.task_id.in_([each.task_id for each in ended])
        of_requests = tuple_(live_text.c.task_id, live_text.c.request_seq).in_(ended)
        connection.execute(live_text.delete().where(of_tasks, of_requests))
    return [None] * len(changes)


def remove_left_behind(connection: Connection) -> None:
    """By workers that died."""
    is_held = select(tasks.c.id).where(tasks.c.id == live_text.c.task_id, tasks.c.worker.is_not(None)).exists()
    connection.execute(live_text.delete().where(~is_held))


def read_pieces(connection: Connection, known: Mapping[OpenRequest, int]) -> Sequence[Piece]:
    """Those after the number that is known of each request, in order."""
    asked = [{"id": task_id, "seq": seq, "known": count} for (task_id, seq), count in known.items()]
    rows = connection.execute(_new_pieces(connection.dialect.name), {"rows": dumps(asked)}).all() if asked else ()
    return sorted(map(Piece._make, rows))


@cache
def _new_pieces(dialect: str) -> TextClause:
    return text(f"""
        SELECT p.task_id, p.request_seq, p.number, p.text
        FROM {bulk.rows(dialect, {"id": "TEXT", "seq": "INTEGER", "known": "INTEGER"})}
        CROSS JOIN workflow_live_text p WHERE p.task_id = r.id AND p.request_seq = r.seq AND p.number >= r.known
    """)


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
