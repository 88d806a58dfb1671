"""`recover` is killed after each of its commits in turn, and run again."""

import subprocess

import pytest

from tests.support.backups import refund, refunding, sqlite_backup
from tests.support.log import Log
from tests.support.payments import pay_and_drop
from workflow import Engine, LogRewound

# It forks, so that the imports are paid for once.
PROGRAM = """
import os, signal, sys
import workflow.features.restores.found_effects
from workflow import Operator
from workflow.features.restores.detector import RestoreDetector

def recover(url, left):
    def committed(self, commits, *, has_jobs, real=RestoreDetector.committed):
        if commits == left:
            os.kill(os.getpid(), signal.SIGKILL)
        real(self, commits, has_jobs=has_jobs)

    RestoreDetector.committed = committed
    with Operator(url) as operator:
        operator.recover(from_log=sys.argv[1], nothing_lost=True)
    os._exit(0)

for number, url in enumerate(sys.argv[2:], 1):
    print(os.waitstatus_to_exitcode(os.waitpid(os.fork() or recover(url, number), 0)[1]), flush=True)
"""
COMMITS = 2


@pytest.mark.slow
def test_it_stays_rewound_until_its_last_commit_and_can_be_run_again(sqlite_rig, payments, tmp_path):
    rig, copies = sqlite_rig, [f"sqlite:///{tmp_path}/restored-{number}.db" for number in range(COMMITS + 1)]

    def session(url):
        return Engine([rig.agent(payments.tool())], url, clock=rig.clock)

    with session(rig.url) as engine:
        engine.submit("clerk", refunding("fraud"), id="ticket-fraud")
        for url in copies:
            sqlite_backup(rig.url.removeprefix("sqlite:///"), url.removeprefix("sqlite:///"))
        engine.submit("clerk", refunding("late"), id="ticket-late")
        engine.cancel("ticket-fraud"), engine.cancel("ticket-late")
        payments.cues.append(pay_and_drop)
        refund(engine, "unknown"), refund(engine, "paid")

    exits, _ = rig.spawn(rig.url, *copies, program=("-c", PROGRAM), stdout=subprocess.PIPE).communicate(timeout=60)
    assert exits.split() == ["-9"] * COMMITS + ["0"]
    for number, url in enumerate(copies, 1):
        if number < COMMITS:
            with pytest.raises(LogRewound), session(url) as engine:
                refund(engine, "paid")
        with session(url) as engine:
            assert engine.recover(from_log=rig.url, nothing_lost=True).rewound is None
            ended = [refund(engine, order).status for order in ("fraud", "late", "unknown", "paid")]
            assert (ended, engine.verify()) == (["cancelled", "cancelled", "blocked", "completed"], [])
    assert [order for order, _ in payments.refunds] == ["unknown", "paid"]


@pytest.mark.slow
def test_what_a_killed_recovery_found_is_reported_by_the_next(sqlite_rig, payments, tmp_path):
    rig, restored = sqlite_rig, f"sqlite:///{tmp_path}/restored.db"
    with Engine([rig.agent(payments.tool())], rig.url, clock=rig.clock) as engine:
        engine.submit("clerk", refunding("1"), id="t")
        sqlite_backup(rig.url.removeprefix("sqlite:///"), tmp_path / "restored.db")
        engine.resume()
    Log(restored).output("cancel", "t")
    exits, _ = rig.spawn(rig.url, restored, program=("-c", PROGRAM), stdout=subprocess.PIPE).communicate(timeout=60)
    assert exits.split() == ["-9"]
    assert "(too_late)" in Log(restored).workflow("recover", "--from-log", rig.url, exits=1).stderr
    Log(restored).output("recover", "--from-log", rig.url, "--nothing-lost")
