"""Commands to copy. Each means the same on the page, on the clipboard and in a shell."""

from collections.abc import Sequence
from dataclasses import dataclass

from workflow.audit.overview import NeedCard
from workflow.core.codes import FINISHED
from workflow.core.commands import command_line
from workflow.loop.remedies import Need, remedies


@dataclass(frozen=True, slots=True)
class Commands:
    db_option: Sequence[str]  # holds no password

    def line(self, name: str, *options: str, id: str | None = None) -> str:
        return command_line(name, [*options, *self.db_option], [] if id is None else [id])

    def choices(self, card: NeedCard) -> list[tuple[str, str]]:
        """What a person may decide, and the command for each."""
        need = Need(
            card.reason, card.task_id, card.call_id, card.operation_id, card.attempt, card.task_status in FINISHED
        )
        return [
            (
                each.when.capitalize(),
                self.line(each.command, *each.options, *("--app", "APP") * each.needs_app, id=each.id),
            )
            for each in remedies(need)
        ]
