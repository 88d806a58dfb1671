"""Servers and helpers that the tests and the benchmark share."""

import os
import shutil


def missing(what):
    """Skip the test, except in CI, where a skip would pass for a check that never ran."""
    import pytest  # The benchmark imports this package without pytest.

    if os.environ.get("CI"):
        pytest.fail(f"{what} is not installed, and CI must run every test. Install it in .ci/run.", pytrace=False)
    pytest.skip(f"{what} is not installed")


def require(program):
    """The path of a program that the test needs."""
    # Debian puts pgbouncer in /usr/sbin, which is not on an ordinary user's PATH.
    return shutil.which(program) or shutil.which(program, path="/usr/sbin") or missing(program)
