"""A log behind a real PgBouncer, and on a file system that refuses locks as NFS does."""

import errno
import fcntl
import os
import threading

import psycopg
import pytest

from tests.support.log import error_of, invoke
from tests.support.rig import Rig, turns
from tests.support.waiting import eventually


@pytest.mark.slow
def test_options_that_pgbouncer_refuses_are_named_with_a_way_that_works(pgbouncer_url, postgres_url):
    refusal = error_of(invoke("db", "upgrade", "--db", f"{pgbouncer_url}?options=-csearch_path%3Dlogs", exits=None))
    assert "PgBouncer does not pass on ?options=" in refusal and "ALTER ROLE name SET search_path" in refusal

    with psycopg.connect(postgres_url, autocommit=True) as server:
        server.execute("CREATE SCHEMA logs")
        server.execute(f"ALTER ROLE CURRENT_USER IN DATABASE {server.info.dbname} SET search_path = logs")
        with Rig(pgbouncer_url) as rig:
            assert rig.run([]).status == "completed"
        assert server.execute("SELECT count(*) FROM logs.workflow_tasks").fetchone() == (1,)


@pytest.mark.slow
def test_a_worker_leaves_no_listen_on_a_poolers_connections(pgbouncer_url):
    def listeners():
        return {thread for thread in threading.enumerate() if thread.name == "workflow-listener"}

    earlier = listeners()
    with Rig(pgbouncer_url) as rig:
        worker, web = rig.engine(), rig.engine()
        working = rig.meanwhile(worker.work)
        for count in (1, 2, 3):
            web.submit("clerk", turns())
            eventually(lambda count=count: len(web.ids(status="completed")) == count)

        # Open together, these three transactions have all of the pool's connections.
        with (
            psycopg.connect(pgbouncer_url) as first,
            psycopg.connect(pgbouncer_url) as second,
            psycopg.connect(pgbouncer_url) as third,
        ):
            channels = [app.execute("SELECT pg_listening_channels()").fetchall() for app in (first, second, third)]
        assert channels == [[], [], []]
        eventually(lambda: listeners() <= earlier)
        worker.stop()
        working.result()


def test_a_file_system_that_refuses_the_lock_is_named(sqlite_url, monkeypatch):
    def as_nfs_does(file, operation, flock=fcntl.flock):
        if operation & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_nfs_does)
    refusal = error_of(invoke("db", "upgrade", "--db", sqlite_url, exits=None))
    assert "as NFS does. Move it to a local disk" in refusal
