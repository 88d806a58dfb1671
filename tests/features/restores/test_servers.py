"""Promotions and point-in-time recovery, on real Postgres servers."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.features.restores import shop
from tests.support.backups import refund, refunding
from tests.support.postgres import Postgres, unprivileged
from tests.support.rig import Rig
from tests.support.sql import column, query
from tests.support.waiting import eventually
from workflow import Engine, LogRewound, Operator
from workflow.common.clock import Clock

pytestmark = pytest.mark.slow

ORDERS = sorted(map(str, range(30)))


class Follower(Postgres):
    """A base backup of `primary`. Started as it is, it is a streaming standby."""

    def __init__(self, primary):
        super().__init__()
        self.primary, self.folder = primary, Path(tempfile.mkdtemp(prefix="workflow-postgres-"))
        if account := unprivileged():
            os.chown(self.folder, account["user"], account["group"])
        self._run("pg_basebackup", "-D", "data", "-R", "--checkpoint=fast", "--no-sync", "--dbname", primary.url)
        self.configure(port=self.port)

    def configure(self, **settings):
        with (self.folder / "data" / "postgresql.auto.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def fall_behind(self):
        self.configure(primary_conninfo="")
        self._run("pg_ctl", "reload", "--pgdata=data")
        eventually(lambda: not column(self.url, "SELECT pid FROM pg_stat_wal_receiver"))

    def take_over(self):
        """A primary that is shut down in good order first sends all that it has."""
        self.primary.stop("fast")
        self._run("pg_ctl", "promote", "--wait", "--pgdata=data")


@pytest.fixture
def standby(own_postgres):
    with Follower(own_postgres) as standby:
        yield standby


@pytest.fixture
def rig(standby, tmp_path):
    hosts = f"127.0.0.1:{standby.primary.port},127.0.0.1:{standby.port}"
    url = f"postgresql://postgres@{hosts}/postgres?target_session_attrs=read-write"
    with Rig(url, folder=tmp_path, clock=Clock()) as rig:
        yield rig


def batch(rig, *options):
    (rig.folder / "in.jsonl").write_text(
        "\n".join(json.dumps({"id": each, "input": refunding(each)}) for each in ORDERS)
    )
    assert rig.spawn("batch", "in.jsonl", "--app", shop.__file__, "--db", rig.url, *options).wait(60) in (0, 3)


def start_workers(rig, count):
    """Each has a witness of its own, as on a host of its own."""
    words = ("worker", "--app", shop.__file__, "--db", rig.url, "--concurrency", 1, "--lease", 6)
    states = ({"WORKFLOW_STATE_DIR": str(rig.folder / f"host-{number}")} for number in range(count))
    return [rig.spawn(*words, env=state, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) for state in states]


def stats(rig):
    with Operator(rig.url) as operator:
        return operator.stats()


def under_way(rig):
    workers = start_workers(rig, 2)
    eventually(lambda: stats(rig).live_workers == 2, 60)
    batch(rig, "--submit-only")
    eventually(lambda: len(rig.effects) >= 4, 60)
    return workers


def test_a_standby_that_lagged_is_rewound_and_nothing_is_repeated(rig, standby):
    rig.output("db", "upgrade")
    workers = under_way(rig)
    standby.fall_behind()
    eventually(lambda known=len(rig.effects): len(rig.effects) >= min(known + 6, len(ORDERS)), 60)  # noqa: B008
    starts = "SELECT count(*) FROM workflow_steps WHERE kind = 'tool_started'"
    surviving = column(standby.url, starts)
    standby.take_over()
    assert [(worker.wait(60), "LOG_REWOUND" in worker.stderr.read()) for worker in workers] == [(3, True)] * 2
    assert column(standby.url, starts) == surviving < [len(rig.effects)], "no effect started before it was noticed"

    rig.output("recover", "--carefully")
    batch(rig, "--output", "out.jsonl")
    assert (sorted(rig.effects), stats(rig).tasks["completed"]) == (ORDERS, len(ORDERS))
    rig.output("verify")


def test_a_standby_that_lost_nothing_needs_no_operator(rig, standby):
    rig.output("db", "upgrade")
    workers = under_way(rig)
    standby.take_over()
    eventually(lambda: stats(rig).tasks["completed"] == len(ORDERS), 60)
    assert (sorted(rig.effects), stats(rig).rewound, [worker.poll() for worker in workers]) == (
        ORDERS,
        None,
        [None] * 2,
    )
    eventually(lambda: column(standby.url, "SELECT timeline FROM workflow_identity") == [2])


def test_one_workers_word_is_not_enough(rig, standby, payments, new_host):
    """The worker that lost a commit went down with the primary."""
    survivor = rig.engine(payments.tool(), lease=1)
    refund(survivor, "1")
    elsewhere = "SELECT 'far:1:a', 1, expires_at, 'far', 1, renewed, 1 FROM workflow_workers"
    query(
        standby.primary.url,
        f"INSERT INTO workflow_workers (id, commits, expires_at, host, lease, renewed, timeline) {elsewhere}",
    )
    standby.take_over()
    with pytest.raises(LogRewound, match="worker far:1:a has not vouched"):
        refund(survivor, "2")
    assert len(payments.refunds) == 1


def test_with_no_worker_alive_the_witness_vouches(rig, standby, payments):
    for order in "12":
        with Engine([rig.agent(payments.tool())], rig.url) as engine:
            assert refund(engine, order).status == "completed"
        if order == "1":
            standby.take_over()


def test_point_in_time_recovery(own_postgres, payments, new_host, request):
    def run(url, order):
        with Engine([rig.agent(payments.tool())], url) as engine:
            return refund(engine, order)

    with Rig(own_postgres.url) as rig:
        recovered = Follower(own_postgres)
        request.addfinalizer(recovered.close)
        run(rig.url, "1")
        query(rig.url, "SELECT pg_create_restore_point('before')")
        run(rig.url, "2")
        own_postgres.stop("immediate")
        archive = own_postgres.folder / "data" / "pg_wal"
        recovered.configure(primary_conninfo="", restore_command=f"cp {archive}/%f %p")
        recovered.configure(recovery_target_name="before", recovery_target_action="promote")
        recovered.start()
        eventually(lambda: column(recovered.url, "SELECT pg_is_in_recovery()") == [False])
        with Operator(recovered.url) as operator:
            assert "witness saw" in operator.recover().rewound
        new_host()
        with pytest.raises(LogRewound, match="no earlier worker or witness vouches"):
            run(recovered.url, "2")
    assert len(payments.refunds) == 2


def test_a_crash_of_the_server_is_no_evidence(own_postgres, payments):
    with Rig(own_postgres.url) as rig:
        engine = rig.engine(payments.tool())
        for order in "12":
            assert refund(engine, order).status == "completed"
            own_postgres.restart("immediate")
        assert refund(rig.engine(payments.tool()), "3").status == "completed"
