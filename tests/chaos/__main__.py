import asyncio
import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from tests.chaos import app
from tests.chaos.storm import FAULTS, Storm
from tests.support.postgres import Postgres
from workflow.testing import ScriptedServer


@click.command(context_settings={"show_default": True})
@click.option("--database", type=click.Choice(["postgres", "sqlite"]), default="postgres", help="A throwaway one.")
@click.option("--tasks", type=click.IntRange(1), default=10_000)
@click.option("--signals", type=click.IntRange(1), default=200, help="Half SIGKILL, half SIGSTOP.")
@click.option("--restarts", type=click.IntRange(0), default=5, help="Crashes of Postgres. SQLite has no server.")
@click.option("--restore", is_flag=True, help="Half way, restore a backup under the workers, and recover carefully.")
@click.option("--from-log", is_flag=True, help="With --restore: kill the workers, and recover from the damaged log.")
@click.option("--workers", type=click.IntRange(3), default=6)
@click.option("--seed", type=int, default=1, help="Fixes the tasks and the order of the blows, not their timing.")
def main(
    database: str, tasks: int, signals: int, restarts: int, restore: bool, from_log: bool, workers: int, seed: int
) -> None:
    """Run tasks while workers are killed and frozen. Exits 1 if a guarantee broke."""
    restarts = restarts if database == "postgres" else 0
    if restarts > signals:
        raise click.UsageError("Each restart follows a signal. Give no more --restarts than --signals.")
    if from_log and not restore:
        raise click.UsageError("--from-log is a way to recover from a restore. Give --restore too.")
    if restore and signals < 4:
        raise click.UsageError("The backup and the restore each follow a signal. Give at least 4 --signals.")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["WORKFLOW_STATE_DIR"] = str(Path(folder, "state"))
        postgres = stack.enter_context(Postgres(fsync=True)) if database == "postgres" else None
        server = stack.enter_context(ScriptedServer(app.model))
        report = asyncio.run(
            Storm(postgres, server, Path(folder), seed).run(
                tasks, signals, restarts, workers, restore=restore, from_log=from_log
            )
        )
    click.echo(json.dumps({"database": database, "seed": seed, **report}))
    raise SystemExit(any(report[name] for name in FAULTS))


if __name__ == "__main__":
    main()
