"""Fixtures for a fleet of workers: PgBouncer, Redis, and a shop on any database."""

import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support import require
from tests.support.postgres import free_port, unprivileged
from tests.support.refunds import Refunds
from tests.support.waiting import eventually


@contextmanager
def serving(command, port, **options):
    def accepts():
        assert process.poll() is None, f"{command[0]} exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            eventually(accepts)
            yield
        finally:
            process.kill()


@pytest.fixture
def pgbouncer_url(postgres_url):
    """Transaction mode, with fewer server connections than one worker has clients."""
    server, port = urlsplit(postgres_url), free_port()
    password = f" password={server.password}" if server.password else ""
    # Not tmp_path, which PgBouncer's account cannot enter.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        settings = Path(folder, "pgbouncer.ini")
        settings.write_text(
            f"[databases]\nlog = host={server.hostname} port={server.port or 5432} dbname={server.path[1:]}"
            f" user={server.username}{password}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        with serving([require("pgbouncer"), settings], port, **unprivileged()):
            yield f"postgresql://worker@127.0.0.1:{port}/log"


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    with serving(
        [require("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""], port, cwd=tmp_path
    ):
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture
def open_shop(tmp_path):
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(Refunds(url, tmp_path))
