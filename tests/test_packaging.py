"""The demo runs from an installed package, in a new environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import require

ROOT = Path(__file__).parents[1]
# Read before the tests' clean environment removes it. The installer may need it.
CERTIFICATES = {name: value for name, value in os.environ.items() if name == "SSL_CERT_FILE"}

# A cold cache has every dependency to download.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    result = subprocess.run(command, cwd=cwd, env=environment | CERTIFICATES, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    """Built from the source distribution, so a file that either one leaves out is missed."""
    run(require("uv"), "build", "--out-dir", folder / "dist", cwd=ROOT)
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    """A new repository of the files as they are now, since the checkout's last commit may be behind them."""
    git, repository = require("git"), folder / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache", "__pycache__"))
    run(git, "init", cwd=repository)
    run(git, "add", ".", cwd=repository)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run(git, *author, "commit", "--message", "Add everything", cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_demo_runs_from_an_install(tmp_path, source):
    uv, environment, elsewhere = require("uv"), tmp_path / "environment", tmp_path / "elsewhere"
    elsewhere.mkdir()
    run(uv, "venv", "--python", sys.executable, environment, cwd=elsewhere)
    run(uv, "pip", "install", "--python", environment, source(tmp_path), cwd=elsewhere)

    result = json.loads(run(environment / "bin" / "workflow", "demo", "--json", cwd=elsewhere))

    assert [task["status"] for task in result["tasks"]] == ["completed", "completed"]
    assert len(result["refunds"]) == 1
    # Without the extras, and with nothing on PATH, they must work all the same.
    for command in result["next"]:
        run("sh", "-c", command, cwd=elsewhere)
    assert list(environment.glob("lib/*/site-packages/workflow/py.typed"))
