"""Runs a page's examples in a process of their own, since some set up logging or tracing for good."""

import os
import runpy

from tests.support.forking import exit_code


def _run(script, environment):
    os.chdir(script.parent)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, suffix in (1, ".out"), (2, ".err"):
        os.dup2(os.open(script.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    runpy.run_path(str(script), run_name="__main__")


def run_script(script, environment):
    """What it printed."""
    code = exit_code(_run, script, os.environ | environment)
    assert code == 0, script.with_suffix(".err").read_text(encoding="utf-8")
    return script.with_suffix(".out").read_text(encoding="utf-8")
