"""`workflow deliver`. The next resume or worker carries the task on."""

from typing import Any

import click

from workflow.cli import bulk, options
from workflow.cli.terminal import one_line, report
from workflow.common.codes import FINISHED
from workflow.common.errors import InputError, ToolError
from workflow.common.text import dumps


@click.command()
@click.argument("operation_id")
@click.option("--result", metavar="JSON", help="It happened. The model gets this as the tool's result.")
@click.option("--error", metavar="CODE", help="It did not happen, and will not. The model gets this error.")
@click.option("--message", metavar="TEXT", help="The error's message, for the model.")
@click.option(
    "--attempt",
    type=click.IntRange(1),
    metavar="N",
    help="The attempt that the outcome is of. An error needs it once there has been more than one.",
)
@options.dry_run
@options.signed
@options.everywhere
def deliver(
    operation_id: str,
    result: str | None,
    error: str | None,
    message: str | None,
    db: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Give a pending operation its outcome.

    The same delivery again changes nothing. One that contradicts the first is refused.
    """
    from workflow.cli.tasks import as_object
    from workflow.engine.operator import Operator

    if (result is None) == (not error) or (message is not None and not error):
        raise InputError("Give either --result JSON, or --error CODE with an optional --message TEXT.")
    outcome = options.json_value("--result", result, '{"signed": true}')
    given |= {"error": ToolError(error, message or "")} if error else {"result": outcome}
    with Operator(db, masked=True) as operator:
        task = operator.deliver(operation_id, **given)
    said = "would be delivered" if given["dry_run"] else "delivered"
    line = one_line(f"{operation_id}  {said}; task {task.id} is {task.status}")
    report(dumps(as_object(task) | {"operation_id": operation_id}) if as_json else line)
    if not given["dry_run"] and task.status not in FINISHED:
        bulk.say_how_to_go_on([task.id])
