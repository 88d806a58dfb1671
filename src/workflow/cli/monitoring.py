"""The options that serve `/metrics` and `/healthz` for the length of a command."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from workflow.cli.options import together
from workflow.cli.terminal import note
from workflow.common.errors import InputError

if TYPE_CHECKING:
    from workflow.database.store import Store

metrics_options = together(
    click.option(
        "--metrics-port",
        type=click.IntRange(0, 65535),
        metavar="N",
        help="Serve /metrics and /healthz on this port. With 0, any free one.",
    ),
    click.option("--metrics-host", metavar="ADDRESS", help="Where to serve them. [default: 127.0.0.1]"),
)


@contextmanager
def monitored(store: "Store", host: str | None, port: int | None) -> Iterator[None]:
    if port is None:
        if host is not None:
            raise InputError("--metrics-host needs --metrics-port.")
        yield
        return
    from workflow.ui.metrics import Monitor, counting_steps, serving

    monitor = Monitor(store)
    with counting_steps(monitor.registry), serving(monitor, host or "127.0.0.1", port) as address:
        note(f"Serving {address}/metrics and /healthz.")
        yield
