"""A breadth-first walk over every state, so that the first trace found to a fault is a shortest one."""

from array import array
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol


class Move(NamedTuple):
    label: str
    state: Hashable
    helps: bool = True  # False for a fault or a cancellation, on which reaching an end must not depend


class System(Protocol):
    start: Hashable

    def moves(self, state) -> Iterable[Move]: ...
    def broken_promise(self, state) -> str | None: ...
    def is_end(self, state) -> bool: ...


class Size(NamedTuple):
    states: int
    moves: int


class Violation(AssertionError):
    def __init__(self, problem: str, trace: list[str]) -> None:
        super().__init__("\n".join([f"{problem}, after:", *(f"{n:4}. {label}" for n, label in enumerate(trace, 1))]))
        self.problem, self.trace = problem, trace


STUCK = "No end can be reached"
RAISED = "The next move raised"


def explore(system: System) -> Size:
    """Raises Violation."""
    states, numbers, parents = [system.start], {system.start: 0}, array("i", [0])
    helped_from: list[list[int]] = [[]]
    moves = 0

    def trace(number: int) -> list[str]:
        labels = []
        while number:
            before = states[parents[number]]
            labels.append(next(move.label for move in system.moves(before) if move.state == states[number]))
            number = parents[number]
        return labels[::-1]

    for number, state in enumerate(states):  # the list grows as it is walked
        try:
            possible = list(system.moves(state))
        except Exception as error:
            raise Violation(f"{RAISED} {error!r}", trace(number)) from error
        moves += len(possible)
        for _, after, helps in possible:
            reached = numbers.setdefault(after, len(states))
            if reached == len(states):
                states.append(after)
                parents.append(number)
                helped_from.append([])
                if problem := system.broken_promise(after):
                    raise Violation(problem, trace(reached))
            if helps and reached != number:
                helped_from[reached].append(number)

    can_end = bytearray(system.is_end(state) for state in states)
    pending = [number for number, ended in enumerate(can_end) if ended]
    while pending:
        for before in helped_from[pending.pop()]:
            if not can_end[before]:
                can_end[before] = True
                pending.append(before)
    if (stuck := can_end.find(0)) >= 0:
        raise Violation(STUCK, trace(stuck))
    return Size(len(states), moves)
