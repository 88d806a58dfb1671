"""Runs a page's examples in a process of their own, since some set up logging or tracing for good."""

import multiprocessing
import os
import runpy

# Forked from a parent that has these, a page starts in milliseconds.
_PRELOADED = ["openai.resources.responses", "workflow.engine.blocking", "workflow.responses.model", "psycopg"]
_PRELOADED += ["alembic.command", "sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite", "pytest"]


def _run(script, environment):
    os.chdir(script.parent)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, suffix in (1, ".out"), (2, ".err"):
        os.dup2(os.open(script.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    runpy.run_path(str(script), run_name="__main__")


def run_script(script, environment):
    """What it printed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=_run, args=(script, os.environ | environment))
    process.start()
    process.join(100)
    code = process.exitcode
    process.kill()
    assert code == 0, script.with_suffix(".err").read_text(encoding="utf-8")
    return script.with_suffix(".out").read_text(encoding="utf-8")
