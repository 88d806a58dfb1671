import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import missing
from tests.support.postgres import find_binaries


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("kind", "restore"),
    [
        ("sqlite", ""),
        ("postgres", ""),
        ("sqlite", "--restore"),
        *((kind, "--restore --from-log") for kind in ("sqlite", "postgres")),
    ],
)
def test_kills_freezes_and_a_database_crash_neither_repeat_nor_lose_an_effect(kind, restore):
    if kind == "postgres" and find_binaries() is None:
        missing("Postgres (initdb and pg_ctl)")
    options = [f"--database={kind}", "--tasks=200", "--signals=6", "--restarts=1", "--workers=4", "--seed=1"]
    options += restore.split()
    command = [sys.executable, "-m", "tests.chaos", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["repeated_effects"], report["lost_effects"]) == (0, 0)
    assert report["completed"] + report["blocked_as_unknown"] == 200
    assert report["procedures_completed"] > 0
    assert report["attempts_cut_off"] > 0, "no signal met a running tool"
    assert not restore or report["attempts_forgotten"] > 0
    assert "--from-log" not in restore or report["writes_made_again"] > 0
