"""Ways in which a SQLite log could lose its commits with no crash at all."""

import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import missing
from tests.support.log import error_of, invoke
from tests.support.payments import REFUND, Payments, pay_before
from tests.support.rig import PATIENCE, Rig, codes, turns
from workflow import DatabaseError, Operator, tool
from workflow.database.connections import Database
from workflow.testing import call

linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has these locks and mounts")
COUNT = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
print(connection.execute("SELECT count(*) FROM workflow_operations WHERE status = 'succeeded'").fetchone()[0])
connection.close()
"""
OTHER_REFUND = call("refund", order_id="43", cents=500)


def successes(path):
    """As another program finds them. If it believes that it is the last to close the log, it deletes the WAL."""
    return int(subprocess.check_output([sys.executable, "-S", "-c", COUNT, path]))


@pytest.fixture
def path(sqlite_log_url):
    return Path(sqlite_log_url.removeprefix("sqlite:///"))


@linux
def test_a_tool_that_reads_every_file_in_the_folder_loses_nothing(sqlite_rig, path):
    @tool(effect="read")
    def search() -> int:
        for each in path.parent.iterdir():
            each.read_bytes()
        return successes(path)

    engine = sqlite_rig.engine(search, Payments().tool())
    with Operator(sqlite_rig.url) as operator:  # another user of the file in this process, which leaves first
        operator.list()
    assert codes(engine.run("clerk", turns(call("search"), REFUND, OTHER_REFUND))) == ["ok"] * 3
    assert successes(path) == 2
    engine.close()
    assert {each.name for each in path.parent.glob("workflow.db*")} == {"workflow.db", "workflow.db-witness"}


def test_a_deleted_wal_is_saved_with_the_result_in_hand_and_nothing_more_starts(sqlite_rig, path):
    latch = sqlite_rig.latch()
    payments = Payments(pay_before(latch))
    held = sqlite_rig.run_until(latch, sqlite_rig.engine(payments.tool()), REFUND, OTHER_REFUND)
    for suffix in ("-wal", "-shm"):
        os.unlink(f"{path}{suffix}")
    latch.open()
    with pytest.raises(DatabaseError, match="was deleted while the log was in use"):
        held.result(PATIENCE)
    assert (payments.refunds, successes(path)) == ([("42", 500)], 1)


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_file_that_is_replaced_stops_the_next_side_effect(sqlite_rig, path, suffix):
    payments = Payments()
    engine = sqlite_rig.engine(payments.tool())
    engine.run("clerk", turns(REFUND))
    os.replace(shutil.copy(f"{path}{suffix}", path.with_name("copy")), f"{path}{suffix}")
    with pytest.raises(DatabaseError, match="moved, replaced or deleted"):
        engine.run("clerk", turns(OTHER_REFUND))
    assert payments.refunds == [("42", 500)]


def test_a_symbolic_link_and_a_renamed_folder_do_no_harm(path, tmp_path):
    (folder := tmp_path / "data").mkdir()
    path.rename(folder / "log.db")
    path.symlink_to(folder / "log.db")
    with Rig(f"sqlite:///{path}") as rig:
        engine = rig.engine(Payments().tool())
        engine.run("clerk", turns(REFUND), id="first")
        engine.get("first")
        folder.rename(tmp_path / "renamed")
        assert codes(engine.run("clerk", turns(OTHER_REFUND))) == ["ok"]
    assert successes(tmp_path / "renamed" / "log.db") == 2


def test_a_file_with_two_names_can_be_read_and_runs_nothing(sqlite_rig, path):
    os.link(path, path.with_name("other.db"))
    payments = Payments()
    with pytest.raises(DatabaseError, match="second hard link"):
        sqlite_rig.run([payments.tool()], REFUND)
    assert (payments.attempts, sqlite_rig.objects("list")) == ([], [])


@linux
@pytest.mark.slow
@pytest.mark.parametrize("mounted", ["file", "folder"])
def test_a_file_that_is_mounted_without_its_folder_is_refused(path, tmp_path, mounted):
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*unshare, "true"]).returncode:
        missing("A mount namespace (unshare)")
    (inside := tmp_path / "in a container").mkdir()
    (inside / path.name).touch()
    pair = (path, inside / path.name) if mounted == "file" else (path.parent, inside)
    script = 'mount --bind "$1" "$2" && "$3" -m workflow db upgrade --db "$4"'
    words = [*unshare, "sh", "-c", script, "sh", *pair, sys.executable, f"sqlite:///{inside / path.name}"]
    done = subprocess.run(words, capture_output=True, text=True)
    refused = (done.returncode, "Mount the folder" in done.stderr)
    assert refused == ((2, True) if mounted == "file" else (0, False)), done.stderr


def test_a_new_log_is_its_owners_alone_and_an_old_one_keeps_its_mode(tmp_path):
    def modes():
        with Rig(f"sqlite:///{tmp_path / 'new.db'}") as rig:
            rig.run([])
            return [stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob("new.db*")]

    assert modes() == [0o600] * 4
    (tmp_path / "new.db").chmod(0o660)
    assert modes() == [0o660] * 4


def test_no_commit_and_so_no_checkpoint_runs_during_anothers_turn(sqlite_rig, path):
    """SQLite's own write lock is free all the while, as it is during the checkpoint that ends a commit."""
    engine = sqlite_rig.engine()
    engine.prepare()
    with closing(Database(sqlite_rig.url)) as other, other.write_turn():
        submitted = sqlite_rig.meanwhile(engine.submit, "clerk", turns())
        with pytest.raises(TimeoutError):
            submitted.result(0.3)
    assert submitted.result(PATIENCE).status == "queued"


@linux
def test_opening_and_closing_beside_a_live_engine_leaks_no_handles(sqlite_rig):
    def handles_after_opening():
        for _ in range(5):
            with Operator(sqlite_rig.url) as operator:
                operator.list()
        return len(os.listdir("/proc/self/fd"))

    sqlite_rig.engine().prepare()
    before = handles_after_opening()
    assert handles_after_opening() <= before


def test_an_old_sqlite_is_named(sqlite_url, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    assert "needs 3.35 or later" in error_of(invoke("db", "upgrade", "--db", sqlite_url, exits=2))
