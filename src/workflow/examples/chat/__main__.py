"""Starts the chat: a scripted model, a web process and two workers. One that is killed is started again."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import click

from workflow.database.connections import URL_VARIABLE
from workflow.examples.payments import Payments
from workflow.features.restores.witness import FOLDER_VARIABLE
from workflow.testing import ScriptedServer

_ROUND_SECONDS = 0.5


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
def main(port: int) -> None:
    """Run the support chat on 127.0.0.1, with a new log in a temporary folder. Needs no API key and no network."""
    if not all(map(find_spec, ["fastapi", "jinja2", "uvicorn"])):
        raise click.ClickException("The chat needs FastAPI and the desk. Install this package with its extra: [chat]")
    from workflow.examples.chat.stand_ins import Webhooks, model

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise click.ClickException(f"Port {port} cannot be used: {error.strerror}. Give another with --port.") from None
    port, folder = listener.getsockname()[1], Path(tempfile.mkdtemp(prefix="workflow-chat-"))
    payments, secret = Payments(folder / "payments.db"), secrets.token_hex(16)
    staff = " ".join(f"{name}:{secrets.token_hex(12)}" for name in ("ana", "ben"))
    settings = {URL_VARIABLE: f"sqlite:///{folder / 'workflow.db'}", FOLDER_VARIABLE: str(folder), "no_proxy": "*"}
    settings |= {"PAYMENTS_FILE": str(payments.path), "CHAT_STAFF": staff, "CHAT_WEBHOOK_SECRET": secret}
    worker = ["workflow", "worker", "--app", f"{__package__}.support"]
    web = ["uvicorn", f"{__package__}.web:app", "--fd", str(listener.fileno()), "--log-level", "warning"]
    commands = {"web": [*web, "--timeout-graceful-shutdown", "1"], "worker 1": worker, "worker 2": worker}

    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listener, ScriptedServer(model) as server, ExitStack() as running:
        env = {**os.environ, **server.env, "OPENAI_RESPONSES_MODEL": "scripted", **settings}
        click.echo("The model and the payment service are stand-ins. The engine, the log and the processes are real.")
        click.echo(f"Chat:  http://127.0.0.1:{port}/\nDesk:  http://127.0.0.1:{port}/desk/inbox")
        click.echo(f"Staff: {staff} (each is name:password)")
        click.echo(f"Log:   {settings[URL_VARIABLE]}\nTry kill -9 on any of these in mid-answer. Ctrl-C ends them all.")
        webhooks, processes = Webhooks(payments, port, secret), dict[str, subprocess.Popen[bytes]]()
        running.callback(_end, processes)
        while True:
            for name, command in commands.items():
                status = processes[name].poll() if name in processes else -1
                if status is not None and status > 0:
                    raise click.ClickException(f"The process {name} ended with status {status}. Its message is above.")
                if status is not None:
                    processes[name] = _start(command, env, folder, [listener.fileno()] if name == "web" else [])
                    click.echo(f"{name} is process {processes[name].pid}")
            time.sleep(_ROUND_SECONDS)
            webhooks.send_due()


def _start(command: list[str], env: Mapping[str, str], folder: Path, files: Sequence[int]) -> subprocess.Popen[bytes]:
    # In a session of its own, so that Ctrl-C reaches it once, from here.
    python = [sys.executable, "-m", *command]
    return subprocess.Popen(python, env=env, cwd=folder, pass_fds=files, start_new_session=True)


def _end(processes: Mapping[str, subprocess.Popen[bytes]]) -> None:
    for process in processes.values():
        process.terminate()
    for process in processes.values():
        process.wait()


if __name__ == "__main__":
    main(prog_name=f"python -m {__package__}")
