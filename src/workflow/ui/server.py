"""Serves the page, on loopback alone."""

import os
import socket

import uvicorn
from starlette.types import ASGIApp

from workflow.common.errors import InputError

_SHUTDOWN_SECONDS = 2


def listen(port: int) -> socket.socket:
    """Bound before anything is printed, so that the address is right and already takes connections."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(
            f"Cannot use port {port}: {cause}. Choose another with --port, or any with --port 0."
        ) from None


def serve(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app, log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    uvicorn.Server(config).run([listener])
