"""Puts a dump into an empty database, and the outside world as it was then into the current folder."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg

from tests.support.sql import query


def kind_of(url):
    return "sqlite" if url.startswith("sqlite") else "postgres"


def restore(app, url):
    """`app` is the module that is kept beside the dump."""
    folder = Path(app.__file__).parent
    dump = (folder / f"{kind_of(url)}.sql").read_text(encoding="utf-8")
    if kind_of(url) == "sqlite":
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(dump)
            connection.execute("PRAGMA journal_mode=WAL")  # as every log has it
    else:
        with psycopg.connect(url) as connection:
            connection.execute(dump)
    shutil.copy(folder / f"{kind_of(url)}-ledger.txt", app.LEDGER)


def effects(app):
    return sorted(line.split()[0] for line in app.LEDGER.read_text().splitlines())


def sqlite_schema(url):
    """Of the log, and not of an app's own tables."""
    found = query(url, "SELECT name, sql FROM sqlite_master WHERE sql NOT NULL AND name LIKE 'workflow%'")
    return {name: sql.split() for name, sql in found}
