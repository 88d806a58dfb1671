"""Commands to copy. Each means the same on the page, on the clipboard and in a shell."""

from collections.abc import Sequence
from dataclasses import dataclass

from workflow.audit.overview import Need
from workflow.core.codes import FINISHED, BlockReason
from workflow.core.commands import command_line


@dataclass(frozen=True, slots=True)
class Commands:
    db_option: Sequence[str]  # holds no password

    def line(self, name: str, *options: str, id: str | None = None) -> str:
        return command_line(name, [*options, *self.db_option], [] if id is None else [id])

    def choices(self, need: Need) -> list[tuple[str, str]]:
        """What a person may decide, and the command for each."""
        task, operation = need.task_id, need.operation_id
        if need.reason is BlockReason.APPROVAL:
            call = ("--call", need.call_id or "")
            return [(f"To {name}", self.line(name, *call, id=task)) for name in ("approve", "deny")]
        if need.reason is BlockReason.OUTCOME_UNKNOWN:
            applied = ("If it happened", self.line("resolve", "--applied", "{}", id=operation))
            again, failed = (self.line("resolve", verdict, id=operation) for verdict in ("--not-applied", "--failed"))
            if need.task_status in FINISHED:
                return [applied, ("If not", failed)]
            return [applied, ("If not, try again", again), ("If not, give up", failed)]
        give_up = ("To give up", self.line("cancel", id=task))
        if need.reason is BlockReason.TOOL_CHANGED:
            return [("Once it is restored", self.line("resume", "--app", "APP", id=task)), give_up]
        return [("Once it is fixed", self.line("retry", id=task)), give_up]
