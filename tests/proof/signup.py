"""An app with a three-step procedure, for a real process that is killed. Its effects are the lines of a file."""

import os
import signal
from pathlib import Path

from sqlalchemy import text

from workflow import Applied, Caller, Engine, NotApplied, ToolContext, procedure, tool

# A resume that waited for this lease would never end.
LEASE_SECONDS = 1_000_000
_points_left = None  # until this process is killed


def _reach(point):
    global _points_left
    if _points_left is not None and (_points_left := _points_left - 1) == 0:
        _append("kills", point)
        os.kill(os.getpid(), signal.SIGKILL)


def _append(name, line):
    with open(name, "a") as file:
        file.write(f"{line}\n")


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


@tool(effect="idempotent", key="customer", idempotency_window=86_400)
def charge(ctx: ToolContext, customer: str) -> str:
    """Charge a card. The bank takes the requests with one key for one charge."""
    _append(f"charges-{customer}", ctx.idempotency_key)
    _reach("inside charge")
    return f"receipt for {customer}"


@tool(effect="transactional", key="customer")
def provision(ctx: ToolContext, customer: str) -> None:
    """Open an account. Nothing in the table stops a second row."""
    ctx.connection.execute(text("INSERT INTO postings VALUES (:a, :b)"), {"a": customer, "b": ctx.call_id})
    _reach("inside provision")


@tool(key="customer")
def mail(customer: str, receipt: str) -> None:
    """Send the receipt."""
    _append(f"mails-{customer}", receipt)
    _reach("inside mail")


@mail.reconciler
def find_mail(ctx, customer, receipt):
    return Applied(None) if lines_of(Path(f"mails-{customer}")) else NotApplied(final=True)


@procedure(tools=[charge, provision, mail])
def onboard(call: Caller, customer: str) -> str:
    _reach("in the function, before charge")
    receipt = call(charge, customer=customer)
    _reach("in the function, after charge")
    call(provision, customer=customer)
    _reach("in the function, after provision")
    call(mail, customer=customer, receipt=receipt)
    _reach("in the function, after mail")
    return receipt


def _enter(folder):
    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        del os.environ[name]


def run_until_killed(database, folder, customer, point_number):
    global _points_left
    _enter(folder)
    with Engine([onboard], database, lease=LEASE_SECONDS, probe=_reach) as engine:
        engine.prepare()
        _points_left = point_number
        engine.run(onboard, {"customer": customer}, id=customer)


def resume(database, folder):
    from workflow.cli.main import main

    _enter(folder)
    main(["resume", "--app", __name__, "--db", database])
