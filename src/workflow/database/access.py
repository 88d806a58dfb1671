"""Who may use a log after a migration: whoever was given it before, and nobody else. The log holds unmasked values."""

import logging
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, inspect, text

from workflow.database.tables import VERSION_TABLE, metadata

# Supabase's Data API acts as these for anyone on the web, and its default privileges give them every new table.
_WEB_ROLES = ("anon", "authenticated")
_VIEWS, _SEQUENCE = "workflow_audit_", "workflow_events_id_seq"
_GRANTS = text("""
    SELECT c.relname, a.grantee = c.relowner, a.privilege_type,
        CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE quote_ident(pg_get_userbyid(a.grantee)) END
    FROM pg_class c, aclexplode(COALESCE(c.relacl, acldefault('r', c.relowner))) a
    WHERE pg_table_is_visible(c.oid)
        AND (c.relname = ANY(:names) OR c.relkind = 'v' AND starts_with(c.relname, :views))
""")

logger = logging.getLogger("workflow")


class _Grant(NamedTuple):
    is_owner: bool
    privilege: str
    role: str


@contextmanager
def access_kept(connection: Connection) -> Iterator[None]:
    """Run migrations inside it."""
    if connection.dialect.name == "sqlite":
        before = _revision(connection)
        yield
        if before not in (None, _revision(connection)):  # a new file has the right mode from the start
            _restrict_files(connection)
    else:
        granted = _grants(connection)
        yield
        _grant_as_before(connection, granted)


def _revision(connection: Connection) -> str | None:
    has_log = inspect(connection).has_table(VERSION_TABLE)
    return connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}")) if has_log else None


def _restrict_files(connection: Connection) -> None:
    """Release 0.1.0 let every account read the file. A right to write it was given on purpose, and stays."""
    name = connection.exec_driver_sql("SELECT file FROM pragma_database_list WHERE name = 'main'").scalar_one()
    for path in filter(Path.is_file, (Path(f"{name}{suffix}") for suffix in ("", "-wal", "-shm"))):
        mode = stat.S_IMODE(path.stat().st_mode)
        lost = (0 if mode & stat.S_IWGRP else stat.S_IRWXG) | (0 if mode & stat.S_IWOTH else stat.S_IRWXO)
        try:
            if mode & lost:
                path.chmod(mode & ~lost)
        except PermissionError:
            logger.warning("Other accounts can read %s. As its owner, run: chmod %o %s", path, mode & ~lost, path)


def _grants(connection: Connection) -> dict[str, set[_Grant]]:
    """By table, view or sequence of the log."""
    found = defaultdict(set)
    names = [*metadata.tables, VERSION_TABLE, _SEQUENCE]
    for name, *grant in connection.execute(_GRANTS, {"names": names, "views": _VIEWS}):
        found[name].add(_Grant(*grant))
    return dict(found)


def _grant_as_before(connection: Connection, before: dict[str, set[_Grant]]) -> None:
    """Take back what default privileges gave on each new table and view, and give it to those who use the old ones."""

    def readers(name: str) -> set[str]:
        return {each.role for each in before.get(name, ()) if each.privilege == "SELECT"} - set(_WEB_ROLES)

    def run(statement: str) -> None:
        connection.execute(text(statement.replace(":", r"\:")))

    # Every process that writes has a row among the workers, and may need to add, change and delete those.
    of_tables = {each for each in before.get("workflow_workers", ()) if each.role in readers("workflow_steps")}
    for name, grants in _grants(connection).items():
        others = {each.role for each in grants if not each.is_owner}
        for role in sorted(others.intersection(_WEB_ROLES) if name in before else others):
            run(f"REVOKE ALL ON {name} FROM {role} CASCADE")
        if name.startswith(_VIEWS) and name not in before:
            for role in sorted(readers(f"{_VIEWS}calls") | readers("workflow_steps")):
                run(f"GRANT SELECT ON {name} TO {role}")
        elif name not in before:
            for _, privilege, role in sorted(of_tables):
                run(f"GRANT {privilege} ON {name} TO {role}")
