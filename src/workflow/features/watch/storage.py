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
