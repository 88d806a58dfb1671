"""Empty logs, backups and restores on each database. Copying a prepared log is far quicker than migrating one."""

import shutil
import sqlite3
import subprocess
import uuid
from contextlib import closing

from tests.support.log import Log
from tests.support.postgres import find_binaries


class SqliteLogs:
    def __init__(self, folder):
        self._folder, self._made = folder, folder / "logs"
        self._empty = folder / "empty.db"
        log = Log(f"sqlite:///{self._empty}")
        log.output("db", "upgrade")
        log.query("SELECT 1 FROM workflow_audit_tasks")  # the last connection to close folds the WAL in

    def new(self):
        return self.restore(self._empty)

    def back_up(self, url):
        path = self._new_path()
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as log, closing(sqlite3.connect(path)) as copy:
            log.backup(copy)
        return path

    def restore(self, backup):
        return f"sqlite:///{shutil.copy(backup, self._new_path())}"

    def discard(self):
        """Delete every log and backup that was made since the last time."""
        shutil.rmtree(self._made, ignore_errors=True)

    def close(self):
        self.discard()

    def _new_path(self):
        self._made.mkdir(exist_ok=True)
        return self._made / f"{uuid.uuid4().hex}.db"


class PostgresLogs:
    def __init__(self, server):
        self._server, self._made = server, []
        self._empty = server.create_database()
        Log(self._empty).output("db", "upgrade")

    def new(self):
        self._made.append(self._server.create_database(self._empty))
        return self._made[-1]

    def back_up(self, url):
        return _run("pg_dump", "--format=custom", url)

    def restore(self, backup):
        self._made.append(self._server.create_database())
        _run("pg_restore", "--dbname", self._made[-1], input=backup)
        return self._made[-1]

    def discard(self):
        """Drop every log that was made since the last time."""
        while self._made:
            self._server.drop_database(self._made.pop())

    def close(self):
        self.discard()
        self._server.drop_database(self._empty)


def _run(program, *arguments, input=None):
    command = [find_binaries() / program, *arguments]
    return subprocess.run(command, input=input, capture_output=True, check=True, timeout=60).stdout
