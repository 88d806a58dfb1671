"""Real processes that start in milliseconds, since they are forked from a parent that has done the imports."""

import multiprocessing

# A process has one fork server, so there is one list.
_PRELOADED = ["openai.resources.responses", "workflow.engine.blocking", "workflow.responses.model", "psycopg"]
_PRELOADED += ["alembic.command", "sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite", "pytest"]
_PRELOADED += ["aiohttp", "workflow.testing"]


def fork(target, *arguments, daemon=False):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=target, args=arguments, daemon=daemon)
    process.start()
    return process


def exit_code(target, *arguments):
    """Of a process that runs `target`, or None if it hung."""
    process = fork(target, *arguments)
    process.join(100)
    code = process.exitcode
    process.kill()
    return code
