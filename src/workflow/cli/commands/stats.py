"""`workflow stats`."""

import click

from workflow.cli import options
from workflow.cli.commands.recover import say_if_rewound
from workflow.cli.terminal import one_line, say, say_json


@click.command()
@options.everywhere
def stats(db: str | None, as_json: bool) -> None:
    """Count the queue, the blocks and the live workers.

    With --json, every key is always there, for alerts.
    """
    from workflow.cli.tasks import tally
    from workflow.engine.operator import Operator

    with Operator(db) as operator:
        found = operator.stats()
    if as_json:
        say_json(found.to_json())
        return
    oldest = f"{found.oldest_waiting_task}, for {found.oldest_waiting_seconds:,.0f} s"
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in found.blocked.items() if count)
    paused = "; ".join(f"{count:,} for the {name}" for name, count in found.paused.items())
    lines = {
        "Queue depth": f"{found.queue_depth:,}",
        "Oldest waiting": one_line(oldest) if found.oldest_waiting_task else "none",
        "Blocked": reasons or "0",
        "Waiting on a pause": one_line(paused) or "0",
        "Unknown outcomes": f"{found.unknown_operations:,}",
        "Live workers": f"{found.live_workers:,}",
        "Held by dead workers": f"{found.abandoned:,}",
    }
    say_if_rewound(found.rewound, careful=found.careful)
    say(tally(found.tasks))
    for name, value in lines.items():
        say(f"{f'{name}:':<22}{value}")
