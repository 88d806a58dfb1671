"""What is measured, and under which conditions."""

from dataclasses import dataclass
from pathlib import Path

NAMES = {"bare": "Bare loop", "ours": "Ours", "dbos": "DBOS", "langgraph": "LangGraph", "absurd": "Absurd"}
DATABASES = {"sqlite": "SQLite", "postgres": "Postgres"}
CALLERS = ("tasks", "threads")
FORMS = ("create", "raw")
# The ways in which each system can run a procedure, and the numbers of tasks in flight that are tried with each.
WAYS = {
    "ours": {"async tools": (16, 64, 256), "def tools": (16, 64, 256)},
    "dbos": {"async": (4, 16, 64), "threads": (1, 4, 16, 64), "a queue": (64,)},
    "absurd": {"4 async workers": (64, 256), "16 async workers": (64, 256), "16 threaded workers": (64, 256)},
}
# What the real commands load, and how it learns where to record its effects.
APP = f"{__package__}.app"
LEDGER_VARIABLE = "BENCHMARK_LEDGER"


@dataclass(frozen=True)
class Entrant:
    system: str
    database: str | None
    # How the model is called. Ours has only its default.
    form: str | None

    @property
    def label(self) -> str:
        parts = [NAMES[self.system], self.database and DATABASES[self.database], self.form == "raw" and "raw JSON"]
        return ", ".join(part for part in parts if part)


ENTRANTS = [
    *(Entrant("bare", None, form) for form in FORMS),
    *(
        Entrant(system, database, form)
        for database in DATABASES
        for system in ("ours", "dbos", "langgraph", "absurd")
        for form in ((None,) if system == "ours" else FORMS)
        if (system, database) != ("absurd", "sqlite")
    ),
]


@dataclass(frozen=True)
class Setting:
    """All that a client process is told."""

    entrant: Entrant
    url: str
    ledger: Path
    result_bytes: int = 24
    # The process kills itself once this many tasks are inside the tool. Zero: never.
    kill_inside: int = 0
    # Only for tasks longer than our default turn limit allows.
    max_turns: int | None = None
    # One of CALLERS, for a job of one refund and no model.
    callers: str | None = None
    # One of the system's WAYS, for a procedure.
    way: str | None = None
    # Report the process's CPU time at each refund.
    time_refunds: bool = False
