"""Throwaway databases, and figures read from the database itself, so that every system is counted alike."""

import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import psycopg

_OTHER_PROCESSES = "SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()"


class SqliteFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.url = f"sqlite:///{path}"

    def execute(self, statement: str) -> list[Any]:
        with closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    def mark(self) -> int:
        # Bytes 8 to 11 of the WAL index count the transactions that wrote. It lasts while a client has the file open.
        return int.from_bytes(Path(f"{self.path}-shm").read_bytes()[8:12], sys.byteorder)

    def commits_since(self, mark: int) -> int:
        return self.mark() - mark

    def server_cpu_seconds(self) -> float:
        """SQLite works in the client's process."""
        return 0.0

    def live_bytes(self) -> int:
        self.execute("VACUUM")
        return int(self.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0])


class PostgresDatabase:
    def __init__(self, url: str, admin_url: str) -> None:
        self.url = url
        self.admin_url = admin_url

    def execute(self, statement: str, *, url: str | None = None) -> list[Any]:
        with psycopg.connect(url or self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def mark(self) -> int:
        return int(self.execute("SELECT pg_current_wal_flush_lsn() - '0/0'")[0][0])

    def commits_since(self, mark: int) -> int:
        # Commit records in the WAL. The statistics views would count read-only transactions too, and lag.
        statement = f"""
            SELECT sum(count) FROM pg_get_wal_stats('0/0'::pg_lsn + {mark}, pg_current_wal_flush_lsn(), true)
            WHERE "resource_manager/record_type" = 'Transaction/COMMIT'"""
        return int(self.execute(statement, url=self.admin_url)[0][0])

    def server_cpu_seconds(self) -> float:
        """Of the server's processes that are alive now."""
        stats = (Path(f"/proc/{pid}/stat") for (pid,) in self.execute(_OTHER_PROCESSES))
        ticks = (int(each) for stat in stats if stat.exists() for each in stat.read_text().split()[13:15])
        return sum(ticks) / os.sysconf("SC_CLK_TCK")

    def live_bytes(self) -> int:
        tables = "FROM pg_stat_user_tables"
        self.execute("VACUUM FULL " + self.execute(f"SELECT string_agg(relid::regclass::text, ', ') {tables}")[0][0])
        return int(self.execute(f"SELECT sum(pg_total_relation_size(relid)) {tables}")[0][0])


Database = SqliteFile | PostgresDatabase
