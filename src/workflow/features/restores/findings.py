"""What a recovery could not put right by itself. Each is logged as an event, so that an auditor finds it later."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection

from workflow.database.tables import events
from workflow.store.decisions import Author

RECOVER = "recover"


@dataclass(frozen=True, slots=True)
class RecoveryFinding:
    """Something that an operator must look at after `recover --from-log`."""

    code: Literal["forked", "too_late", "ran_twice", "write_lost", "result_differs"]
    message: str
    task_id: str | None = None
    operation_id: str | None = None

    def log(self, connection: Connection, author: Author) -> None:
        about = {"task_id": self.task_id, "operation_id": self.operation_id}
        connection.execute(
            events.insert(), author.event(RECOVER) | about | {"status": self.code, "message": self.message}
        )
