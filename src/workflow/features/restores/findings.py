"""What a recovery could not put right by itself. Each is logged as an event, so that an auditor finds it later."""

from dataclasses import dataclass
from typing import Literal, get_args

from sqlalchemy import Connection, func, select

from workflow.database.tables import events
from workflow.store.decisions import Author

RECOVER = "recover"
_REPORTED = "findings_reported"

Code = Literal["forked", "too_late", "ran_twice", "write_lost", "result_differs"]


@dataclass(frozen=True, slots=True)
class RecoveryFinding:
    """Something that an operator must look at after `recover --from-log`."""

    code: Code
    message: str
    task_id: str | None = None
    operation_id: str | None = None

    def log(self, connection: Connection, author: Author) -> None:
        about = {"task_id": self.task_id, "operation_id": self.operation_id}
        connection.execute(
            events.insert(), author.event(RECOVER) | about | {"status": self.code, "message": self.message}
        )


def unreported(connection: Connection) -> list[RecoveryFinding]:
    """The logged findings that no recovery has yet returned, as when it was killed after its copy."""
    ours = events.c.action == RECOVER
    since = connection.scalar(select(func.max(events.c.id)).where(ours, events.c.status == _REPORTED)) or 0
    logged = select(events).where(ours, events.c.id > since, events.c.status.in_(get_args(Code)))
    rows = connection.execute(logged.order_by(events.c.id)).all()
    return [RecoveryFinding(row.status, row.message or "It was erased.", row.task_id, row.operation_id) for row in rows]


def note_reported(connection: Connection, author: Author) -> None:
    connection.execute(events.insert(), author.event(RECOVER) | {"status": _REPORTED})
