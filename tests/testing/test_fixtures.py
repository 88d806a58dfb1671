"""The pytest plugin, as a user's own suite would use it."""

import os
import subprocess
import sys

import pytest

SUITE = """
import os

import pytest

from workflow import Ledger, Operator, tool

paid = []


@tool(key="order")
def refund(order: str) -> None:
    paid.append(order)


@pytest.mark.parametrize("number", [1, 2])
def test_refund(workflow_log, number):
    with Operator(workflow_log) as operator:
        assert operator.list() == []
    for url in workflow_log, None:
        with Ledger([refund], url) as ledger:
            ledger.call(refund, {"order": "42"})
    assert len(paid) == number
    assert os.listdir(os.environ["WORKFLOW_STATE_DIR"])


def test_the_environment_is_put_back():
    assert os.environ["WORKFLOW_DATABASE_URL"] == "sqlite:///real.db"
"""


@pytest.mark.slow
def test_each_test_has_a_log_and_a_state_folder_of_its_own(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["workflow.testing.fixtures"]')
    (tmp_path / "test_app.py").write_text(SUITE)
    real = {"WORKFLOW_STATE_DIR": str(tmp_path / "state"), "WORKFLOW_DATABASE_URL": "sqlite:///real.db"}
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'base'}"]
    env = os.environ | real | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "3 passed" in result.stdout, result.stdout
    assert not (tmp_path / "state").exists() and not (tmp_path / "real.db").exists()


@pytest.mark.slow
def test_the_rest_of_the_kit_needs_no_pytest():
    program = "import sys; from workflow.testing import *; print('pytest' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
