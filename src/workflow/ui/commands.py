"""Commands to copy. Each means the same on the page, on the clipboard and in a shell."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from workflow.common.errors import command_words
from workflow.loop.remedies import Remedy

# The options whose value is the operator's to give: a label, and what to type.
BLANKS = {
    "--applied": ("Result", 'If it happened: JSON for the model, such as {"id": "re_1"}'),
    "--reason": ("Reason", "Why you decide so, for the log"),
    "--app": ("App", "The Python file or module that has the agent"),
}
_DECISIONS = ("resolve", "approve", "deny", "cancel", "retry", "undo")


class Word(NamedTuple):
    text: str
    blank: str | None  # the option of BLANKS that this is the value of


class CommandToCopy(NamedTuple):
    label: str
    words: list[Word]


@dataclass(frozen=True, slots=True)
class Commands:
    """Makes the page's commands, with the options that every one of them needs."""

    db_option: Sequence[str]  # holds no password
    app: str | None = None

    def one(self, label: str, name: str, *options: str, id: str | None = None) -> CommandToCopy:
        """A command under a label. A decision gets a blank for its reason."""
        given = [*options, *("--reason", "") * (name in _DECISIONS), *self.db_option]
        given += ("--app", self.app or "APP") * (name == "resume")
        words = command_words(name, given, [] if id is None else [id])
        # A call's id is the model's text, and could be spelled like an option.
        after = [None, *(word if before != "--call" else None for before, word in pairwise(["", *words]))]
        blanks = [option if option in BLANKS and not (option == "--app" and self.app) else None for option in after]
        return CommandToCopy(label, list(map(Word, words, blanks)))

    def of(self, remedy: Remedy) -> CommandToCopy:
        command = remedy.command
        return self.one(remedy.when.capitalize(), command.name, *command.options, id=command.ids[0])


def blanks_in(commands: Sequence[CommandToCopy]) -> dict[str, tuple[str, str]]:
    """The entries of `BLANKS` that these commands need."""
    present = {word.blank for command in commands for word in command.words}
    return {option: about for option, about in BLANKS.items() if option in present}
