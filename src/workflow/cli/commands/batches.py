"""`workflow batches`, `pause` and `unpause`."""

from typing import TYPE_CHECKING

import click

from workflow.cli import hints, options
from workflow.cli.terminal import note, one_line, say, say_json
from workflow.common.codes import Status
from workflow.common.text import dollars

if TYPE_CHECKING:
    from workflow.features.batches.control import Batch

_HEADER = ("NAME", "STATUS", "TASKS", "COMPLETED", "FAILED", "BLOCKED", "TOKENS", "COST", "LIMITS")


@click.command()
@options.everywhere
def batches(db: str | None, as_json: bool) -> None:
    """List batches, with their progress and cost.

    The newest come first. FAILED counts cancelled tasks too.
    """
    from workflow.engine.operator import Operator

    with Operator(db) as operator:
        found = operator.batches()
    if not found:
        note("There are no batches yet.")
    elif as_json:
        for batch in found:
            say_json(batch.to_json())
    else:
        rows = [_HEADER, *map(_cells, found)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _cells(batch: "Batch") -> tuple[str, ...]:
    counts = batch.counts
    failed = counts[Status.FAILED] + counts[Status.CANCELLED]
    numbers = (sum(counts.values()), counts[Status.COMPLETED], failed, counts[Status.BLOCKED], batch.tokens)
    limits = [
        batch.max_cost and f"max {dollars(batch.max_cost)}",
        batch.tokens_left is not None and f"{batch.tokens_left:,} tokens left",
        batch.requests_per_minute and f"{batch.requests_per_minute:,.0f} rpm",
        batch.tokens_per_minute and f"{batch.tokens_per_minute:,.0f} tpm",
        batch.concurrency and f"{batch.concurrency:,} at once",
        batch.priority and f"priority {batch.priority}",
        batch.delivery == "batch" and "Batch API",
    ]
    cost = "-" if batch.cost is None else dollars(batch.cost)
    shown = ", ".join(limit for limit in limits if isinstance(limit, str))
    return (one_line(batch.name), batch.status, *(f"{number:,}" for number in numbers), cost, shown)


@click.command()
@click.argument("name", type=options.Name())
@options.signed
@options.everywhere
def pause(name: str, by: str | None, reason: str | None, db: str | None, as_json: bool) -> None:
    """Hold a batch, in every process.

    Requests and tools that are under way finish and are recorded. Nothing new starts.
    """
    from workflow.engine.operator import Operator

    with Operator(db) as operator:
        changed = operator.pause(name, by=by, reason=reason)
    way_on = hints.command("unpause", ids=[name])
    said = f"Batch {name} {'is' if changed else 'was already'} paused. To go on: {way_on}"
    say_json({"name": name, "paused": True, "changed": changed}) if as_json else say(one_line(said))


@click.command()
@click.argument("name", type=options.Name())
@options.signed
@options.everywhere
def unpause(name: str, by: str | None, reason: str | None, db: str | None, as_json: bool) -> None:
    """Let a paused batch go on."""
    from workflow.engine.operator import Operator

    with Operator(db) as operator:
        changed = operator.unpause(name, by=by, reason=reason)
    way_on = "Workers take it up by themselves. With no worker, run its `workflow batch` command again."
    said = f"Batch {name} may go on. {way_on}" if changed else f"Batch {name} was not paused."
    say_json({"name": name, "paused": False, "changed": changed}) if as_json else say(one_line(said))
