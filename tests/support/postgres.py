"""A throwaway Postgres server, made from the installed binaries. Needs no pytest, so the benchmark can use it too.

with Postgres(fsync=True) as server:
    url = server.create_database()
"""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
from psycopg import sql


def find_binaries():
    """The folder that holds the server's programs, or None."""
    folders = []
    if initdb := shutil.which("initdb"):
        folders += [Path(initdb).resolve().parent]
    if pg_config := shutil.which("pg_config"):
        folders += [Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip())]
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return next((folder for folder in folders if (folder / "initdb").exists() and (folder / "pg_ctl").exists()), None)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def unprivileged():
    """Arguments for `subprocess` that drop root, which Postgres and PgBouncer refuse to run as."""
    if os.geteuid() != 0:
        return {}
    try:
        account = pwd.getpwnam("postgres")
    except KeyError:
        account = pwd.getpwnam("nobody")
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


class Server:
    """A running server, reached at `url` as a role that may create databases."""

    def __init__(self, url):
        self.url = url

    def create_database(self, template=None):
        """The URL of a new database: empty, or a copy of `template` (a URL or a name), which must be idle."""
        name = f"workflow_test_{uuid.uuid4().hex[:12]}"
        source = urlsplit(template).path.lstrip("/") if template else "template0"
        self._execute("CREATE DATABASE {} TEMPLATE {}", name, source)
        return urlsplit(self.url)._replace(path=f"/{name}").geturl()

    def drop_database(self, url):
        self._execute("DROP DATABASE IF EXISTS {} WITH (FORCE)", urlsplit(url).path.lstrip("/"))

    def _execute(self, statement, *names):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(sql.SQL(statement).format(*map(sql.Identifier, names)))


class Postgres(Server):
    """A private server on loopback. Data and port survive `stop` and `restart`; `close` deletes it all.

    `fsync` is off for tests: commits still survive a killed server, just not a lost machine. Measure with it on.
    """

    def __init__(self, *, fsync=False):
        self.binaries = find_binaries()
        if self.binaries is None:
            raise RuntimeError("Postgres is not installed. On Debian, run: apt-get install postgresql")
        self.fsync = fsync
        self.port = free_port()
        self.folder = None
        super().__init__(f"postgresql://postgres@127.0.0.1:{self.port}/postgres")

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def start(self):
        if self.folder is None:
            self._initialize()
        self._run("pg_ctl", "start", "--wait", "--pgdata=data", "--log=server.log")

    def stop(self, mode="fast"):
        """`fast` is an orderly shutdown; `immediate` is a crash, recovered from at the next start."""
        if self.folder and (self.folder / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "--pgdata=data", f"--mode={mode}")

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    def close(self):
        self.stop("immediate")
        if self.folder:
            shutil.rmtree(self.folder)
            self.folder = None

    def _initialize(self):
        # Not pytest's tmp_path: the server's account cannot enter that.
        self.folder = Path(tempfile.mkdtemp(prefix="workflow-postgres-"))
        if account := unprivileged():
            os.chown(self.folder, account["user"], account["group"])
        self._run("initdb", "data", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
        with (self.folder / "data" / "postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\nunix_socket_directories = ''\n"
                f"fsync = {'on' if self.fsync else 'off'}\nmax_connections = 300\n"
            )

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self.binaries / program, *arguments],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **unprivileged(),
        )
        if done.returncode:
            log = self.folder / "server.log"
            raise RuntimeError(f"{program} failed:\n{done.stderr}{log.read_text()[-2000:] if log.exists() else ''}")
