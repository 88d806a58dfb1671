"""Backups and restores, made with the databases' own tools."""

import sqlite3
import subprocess
from contextlib import closing

from sqlalchemy import make_url

from tests.support.postgres import find_binaries
from tests.support.rig import turns
from workflow.testing import call


def sqlite_backup(source, target):
    """What the shell's `.backup` and `.restore` do. A target that exists is overwritten in place."""
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def postgres_tool(name, *arguments):
    subprocess.run([find_binaries() / name, *map(str, arguments)], check=True, capture_output=True)


def copy_database(source, target, folder):
    """Copy a whole database into an empty one. Both are URLs."""
    if source.startswith("sqlite"):
        sqlite_backup(make_url(source).database, make_url(target).database)
    else:
        postgres_tool("pg_dump", "--format=custom", f"--file={folder / 'copy.dump'}", source)
        postgres_tool("pg_restore", f"--dbname={target}", folder / "copy.dump")


class Backup:
    """Of a log on either database, as it stands."""

    def __init__(self, url, folder):
        self.url, self.file = url, folder / "backup"
        self.path = make_url(url).database if url.startswith("sqlite") else None
        if self.path:
            sqlite_backup(self.path, self.file)
        else:
            schema = url.partition("search_path%3D")[2] or "public"
            postgres_tool("pg_dump", "--format=custom", f"--file={self.file}", f"--table={schema}.*", url)

    def restore(self):
        """Over the log itself."""
        if self.path:
            sqlite_backup(self.file, self.path)
        else:
            postgres_tool("pg_restore", "--clean", "--single-transaction", f"--dbname={self.url}", self.file)


def refunding(order):
    return turns(call("refund", order_id=order, cents=500))


def refund(engine, order, **options):
    return engine.run("clerk", refunding(order), **{"id": f"ticket-{order}"} | options)
