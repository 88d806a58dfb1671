"""What runs for the length of one command: an engine, with what the signals do to it, and the server of metrics."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar, Unpack

import click

from workflow.cli import hints
from workflow.cli.terminal import UNFINISHED, abandon, note, user_code
from workflow.common.errors import DatabaseError, InputError

if TYPE_CHECKING:
    from workflow.database.store import Store
    from workflow.definition.agent import Agent
    from workflow.engine.asynchronous import AsyncEngine
    from workflow.engine.host import EngineOptions

T = TypeVar("T")

_ASKED = (signal.SIGINT, signal.SIGTERM)


def load_agents(app: str, name: str | None = None) -> list["Agent"]:
    """The app's agents, or only the named one."""
    from workflow.definition.app import load_app, pick_agent

    with user_code():
        agents = load_app(app)
    return agents if name is None else [pick_agent(agents, name)]


def with_engine(
    agents: Iterable["Agent"],
    db: str | None,
    work: Callable[["AsyncEngine"], Awaitable[T]],
    **options: Unpack["EngineOptions"],
) -> T:
    """Run `work` with an engine that is opened for it, and return its result.

    SIGTERM, Ctrl-C or a hangup lets running tools finish and be recorded. A second signal exits at once.
    """
    from workflow.engine.asynchronous import AsyncEngine

    options["masked"] = True
    engine = AsyncEngine(agents, db, **options)

    async def main() -> T:
        loop, signals = asyncio.get_running_loop(), 0

        # Not the loop's own handlers, which would not run while a tool blocks the loop.
        def on_signal(number: int, _: object) -> None:
            nonlocal signals
            # A terminal that closes can hang up twice, and nobody asked for haste.
            signals += number in _ASKED
            if signals > 1:
                os._exit(UNFINISHED)
            loop.call_soon_threadsafe(engine.stop)
            try:
                os.write(2, b"Stopping once the running tools have finished. A second signal exits at once.\n")
            except OSError:  # the terminal, or whatever read our pipe, is gone
                abandon(sys.stderr)

        # Under nohup a hangup stays ignored. Windows has none.
        hangups = [
            each for each in signal.Signals if each.name == "SIGHUP" and signal.getsignal(each) == signal.SIG_DFL
        ]
        before = {number: signal.signal(number, on_signal) for number in (*_ASKED, *hangups)}
        try:
            async with engine:
                return await work(engine)
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    try:
        with user_code(), warnings_as_notes():
            return asyncio.run(main())
    except DatabaseError as error:
        if not engine.store.has_written:
            raise
        note(hints.render("Error:", *error.parts))
        raise click.exceptions.Exit(UNFINISHED) from None


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print logged warnings through `note`, since one can quote a provider or a tool.

    An app that sets up logging itself keeps its own handlers.
    """
    before, logging.lastResort = logging.lastResort, _Notes(logging.WARNING)
    try:
        yield
    finally:
        logging.lastResort = before


@contextmanager
def monitored(store: "Store", host: str | None, port: int | None) -> Iterator[None]:
    """Serve `/metrics` and `/healthz` meanwhile, if a port was given."""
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
