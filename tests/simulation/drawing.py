"""The table of moves, and how a random move and its arguments are drawn.

A drawer is a function from a `Draw` to one argument. It gives None to leave the argument out.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

MOVES = {}

_STEPS = ("hold_seat", "free_seat", "book_room", "cancel_room", "charge", "send_mail", "give_up", "refuse", "child")
_KEYED = _STEPS[:5]
_UNDONE = {"free_seat": "hold_seat", "cancel_room": "book_room"}
# A run of one task with two calls passes about this many points.
_LATEST_CRASH = 24


@dataclass(frozen=True)
class Move:
    play: Callable
    weight: float
    group: str | None
    drawers: dict


def move(weight, group=None, **drawers):
    """Registers `function(sim, **arguments)` as a move, with a drawer for each argument.

    The function returns a few words on what happened. A move with a `group` is drawn only if that is switched on.
    """

    def register(function):
        MOVES[function.__name__] = Move(function, weight, group, drawers)
        return function

    return register


class NothingFits(Exception):
    """The move has nothing to act on."""


class Draw(random.Random):
    """Draws the moves of one story.

    Each story has only some of the moves, steps and keys. Rare sequences, such as four calls on one key with no
    worker in between, come far sooner that way than when everything is always possible.
    """

    def __init__(self, seed, groups):
        super().__init__(seed)
        self.sim, self.story = None, []
        self.length = self.randint(6, 22)
        known = [name for name, each in MOVES.items() if each.group is None or each.group in groups]
        self._moves = [name for name in known if MOVES[name].group or self.random() < 0.55]
        self._moves.append(self.choice(["run", "run", "submit", "batch", "call"]))
        self.steps = self.sample(_STEPS, self.randint(1, 5))
        self.steps += [_UNDONE[step] for step in self.steps if step in _UNDONE]
        self.trips = self.choice(["A", "A", "AB", "ABC"])
        self.tenants = self.choice([["acme"], ["acme"], ["acme", "bolt"]])
        self.threads = self.choice([[None], [None], [None, "chat"], ["chat"]])
        self.crash_rate = self.choice([0, 0, 0.2, 0.5])

    def next_move(self, sim):
        """The next move, chosen for the state that the story has reached."""
        self.sim = sim
        self.story.append(self._repeated() or self._new())
        return self.story[-1]

    def _repeated(self):
        if self.story and self.random() < 0.15:
            return dict(self.choice([self.story[-1], self.choice(self.story)]))
        return None

    def _new(self):
        while True:
            [name] = self.choices(self._moves, [MOVES[name].weight for name in self._moves])
            try:
                drawn = {key: drawer(self) for key, drawer in MOVES[name].drawers.items()}
            except NothingFits:
                continue
            return {"move": name} | {key: value for key, value in drawn.items() if value is not None}

    def pick(self, options):
        if not (options := list(options)):
            raise NothingFits
        return self.choice(options)


def one_of(*options):
    return lambda draw: draw.choice(options)


def sometimes(chance):
    return lambda draw: draw.random() < chance or None


def a_task(*statuses, reason=None):
    """Mostly a task that the move suits. Now and then any task, to try the refusals."""

    def drawer(draw):
        rows = [draw.sim.tasks[id] for id in draw.sim.names if id in draw.sim.tasks]
        if draw.random() > 0.1:
            rows = [row for row in rows if row["status"] in statuses and reason in (None, row["blocked_reason"])]
            rows = [row for row in rows if row["role"] != "notice"]
        return draw.sim.name_of(draw.pick(rows)["task_id"])

    return drawer


def a_filter(*fields):
    """A filter that some task matches, such as {"tenant": "acme"}."""

    def drawer(draw):
        rows = [draw.sim.tasks[id] for id in draw.sim.names if id in draw.sim.tasks]
        return draw.pick({field: row[field]} for row in rows for field in fields if row[field])

    return drawer


def a_new_id(draw):
    """Now and then an id that is spelled like one of those that the engine makes."""
    if draw.sim.submissions and draw.random() < 0.1:
        return f"{draw.choice(list(draw.sim.submissions))}.redo-1"
    return f"t{len(draw.story) + 1}"


def a_tenant(draw):
    return draw.choice(draw.tenants)


def a_thread(draw):
    return draw.choice(draw.threads)


def a_plan(draw, *, nested=False):
    steps = [step for step in draw.steps if not (nested and step == "child")] or ["hold_seat"]
    return [_step(draw, draw.choice(steps)) for _ in range(draw.randint(1, 2 if nested else 3))]


def a_keyed_step(draw):
    return _step(draw, draw.choice([step for step in draw.steps if step in _KEYED] or _KEYED))


def _step(draw, name):
    if name == "child":
        return a_plan(draw, nested=True)
    if name == "charge":
        return f"charge {draw.choice(draw.trips)} {draw.choice([50, 500])}"
    return f"{name} {draw.choice(draw.trips)}" if name in _KEYED else name


# For a move that runs in a process of the app: whether in the old one, and where that crashes.
IN_A_PROCESS = {
    "old": lambda draw: (draw.sim.old is not None and draw.random() < 0.5) or None,
    "crash": lambda draw: draw.randint(1, _LATEST_CRASH) if draw.random() < draw.crash_rate else None,
}
