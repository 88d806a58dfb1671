"""What the core asks of whatever hides sensitive values."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol

from workflow.log.steps import S, Step


class Masking(Protocol):
    """Hides one task's sensitive values and files. It is false if there are no such values."""

    def __bool__(self) -> bool: ...

    def mask(self, step: S) -> S:
        """The step, with what may be shown of it."""

    def learn(self, step: Step) -> None:
        """From now on, hide whatever is sensitive in a step of another task."""

    def learn_hidden(self, stored_json: str, shown_json: str) -> None:
        """From now on, hide whatever the second text hides of the first."""

    def result(self, tool: str, data_json: str) -> str | None:
        """A tool's result as it may be shown, or None if nothing in it is hidden."""

    def text(self, text: str) -> str:
        """Words for people, as they may be shown."""


# Takes the steps so far, today's sensitive fields by tool, and today's patterns.
MakeMasking = Callable[[Sequence[Step], Mapping[str, Collection[str]], Iterable[str]], Masking]


def shown_key(key_json: str | None) -> str | None:
    """A key as the views show it. A plain string is bare, so that `WHERE key = '42'` finds it."""
    return key_json[1:-1] if key_json and key_json.startswith('"') and "\\" not in key_json else key_json
