"""`workflow seal`."""

from dataclasses import asdict
from pathlib import Path

import click

from workflow.cli import options
from workflow.cli.terminal import note, say, say_json


@click.command()
@click.option("--output", type=click.Path(path_type=Path), required=True, metavar="FILE", help="A new file.")
@options.everywhere
def seal(output: Path, db: str | None, as_json: bool) -> None:
    """Write digests of the log, to prove later changes.

    Keep the file where the database's owner cannot write, and check the log against it with `verify --seal`. It holds
    ids and digests, and no content. Workers may go on running.
    """
    from workflow.engine.operator import Operator

    with Operator(db) as operator:
        made = operator.seal(output)
    if as_json:
        say_json(asdict(made))
    else:
        say(f"Sealed at {made.sealed_at}. Tasks: {made.tasks:,}. Steps: {made.steps:,}. Digest: {made.digest}")
        note(f"Keep {output} where the database's owner cannot write.")
