"""`workflow undo`. The next resume or worker runs the undos."""

from typing import Any

import click

from workflow.cli import bulk, options
from workflow.cli.terminal import one_line, report
from workflow.common.text import dumps


@click.command()
@click.argument("id")
@options.dry_run
@options.signed
@options.everywhere
def undo(id: str, db: str | None, as_json: bool, **given: Any) -> None:
    """Queue a task that undoes what a finished one did.

    It runs each tool's undo, the newest first, and leaves alone whatever another task was given. A failed task can no
    longer be retried afterwards.
    """
    from workflow.cli.tasks import as_object
    from workflow.engine.operator import Operator

    with Operator(db, masked=True) as operator:
        task = operator.undo(id, **given)
    line = f"{id}  would be undone" if given["dry_run"] else f"{task.id}  {task.status}  undoes {id}"
    report(dumps(as_object(task)) if as_json else one_line(line))
    if not given["dry_run"]:
        bulk.say_how_to_go_on([task.id])
