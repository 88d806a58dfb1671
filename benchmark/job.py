"""One task of the benchmark. Its prompt carries the script, so the model server keeps no state."""

import re
from dataclasses import dataclass
from typing import Self

IN_FLIGHT = 64
ANSWER = "Every item of the order has been refunded."


@dataclass(frozen=True)
class Job:
    id: str
    calls: int = 3
    # The model makes its first call twice, under two call ids.
    repeat: bool = False
    # The model makes all its calls in one turn.
    at_once: bool = False

    @property
    def prompt(self) -> str:
        manner = (" again" if self.repeat else "") + (" at once" if self.at_once else "")
        return f"Refund {self.calls} items of order {self.id}{manner}."

    @classmethod
    def from_prompt(cls, prompt: str) -> Self:
        found = re.fullmatch(r"Refund (\d+) items of order (\S+)( again)?( at once)?\.", prompt)
        if found is None:
            raise ValueError(f"Not a benchmark prompt: {prompt!r}")
        return cls(found[2], int(found[1]), bool(found[3]), bool(found[4]))

    @property
    def items(self) -> list[str]:
        """The key of each side effect that should happen, once."""
        return [f"{self.id}/{number}" for number in range(self.calls)]

    @property
    def script(self) -> list[str]:
        """The item that the model asks to refund in each call."""
        return self.items[:1] + self.items if self.repeat else self.items
