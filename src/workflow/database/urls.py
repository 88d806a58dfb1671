"""Reads a database's URL, and writes it out again without its secrets."""

import os
import re

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from workflow.common.errors import InputError

_POSTGRES_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "15"}
_EXAMPLES = "Use sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME."
_HOST = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::(\d+))?")
# libpq's postgresql://h1:5432,h2:5432/name, which SQLAlchemy takes only as a query.
_HOST_LIST = re.compile(r"(postgres[\w+]*://(?:[^@]*@)?)([^/?@]*,[^/?@]*)((?:/[^?@]*)?(?:\?.*)?)")


def parse(given: str) -> URL:
    """The URL with its driver, its defaults and an absolute path. Raises InputError if it cannot hold a log."""
    try:
        url = _with_host_list(*found.groups()) if (found := _HOST_LIST.fullmatch(given)) else make_url(given)
    except (ArgumentError, ValueError, TypeError):
        raise InputError(f"The database URL cannot be read. {_EXAMPLES}") from None
    backend = url.get_backend_name()
    if backend in ("postgres", "postgresql"):
        if "@" in (url.host or "") + (url.database or ""):
            # Part of the password was taken for the host, and an error would print it.
            raise InputError("The database URL has more than one @. Write an @ in the password as %40.")
        # Of several hosts, libpq would take the first that answers, even a standby.
        primary = {"target_session_attrs": "read-write"} if "," in _hosts(url) else {}
        return url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **primary, **url.query})
    if backend != "sqlite":
        raise InputError(f"The log cannot be kept in {backend}. {_EXAMPLES}")
    if url.database in (None, "", ":memory:"):
        raise InputError(f"A log in memory would not outlive a crash. {_EXAMPLES}")
    return URL.create("sqlite", database=os.path.abspath(os.path.expanduser(url.database or "")))


def name_of(url: URL) -> str:
    """The URL for messages, with no password and no options."""
    if url.drivername == "sqlite":
        return f"sqlite:///{url.database}"
    if "," in _hosts(url):
        return f"postgresql://{f'{url.username}@' if url.username else ''}{_hosts(url)}/{url.database or ''}"
    return str(URL.create("postgresql", url.username, None, url.host, url.port, url.database))


def for_commands(url: URL) -> str:
    """The URL for a command line, with no secrets.

    It leads to the same log from any folder. The query stays, since it can choose the host or the schema.
    """
    if url.drivername == "sqlite":
        return name_of(url)
    query = {
        name: value
        for name, value in url.query.items()
        if _POSTGRES_DEFAULTS.get(name) != value and not name.lower().endswith(("password", "secret", "_key"))
    }
    return url._replace(password=None).set(drivername="postgresql", query=query).render_as_string()


def _with_host_list(before: str, hosts: str, after: str) -> URL:
    found = [match for each in hosts.split(",") if (match := _HOST.fullmatch(each))]
    if len(found) != hosts.count(",") + 1:
        raise ValueError("not a list of hosts")
    names, ports = ",".join(each[1] or each[2] for each in found), ",".join(each[3] or "5432" for each in found)
    return make_url(before + after).update_query_dict({"host": names, "port": ports})


def _hosts(url: URL) -> str:
    """The hosts in the query, each with its port."""
    hosts, ports = (",".join(url.normalized_query.get(name, ())).split(",") for name in ("host", "port"))
    return ",".join(map(":".join, zip(hosts, ports, strict=True)) if len(hosts) == len(ports) > 1 else hosts)
