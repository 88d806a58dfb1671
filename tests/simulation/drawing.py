"""The table of moves, and how a random move and its arguments are drawn.

A drawer is a function from a `Draw` to one argument. It gives None to leave the argument out.
"""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tests.simulation.plans import GROUPS, UNDOS, is_child

MOVES = {}

_MAKERS = ("hold_seat", "book_room", "charge", "rent_car")
_KEYED = (*_MAKERS, *UNDOS.values())
_STEPS = (*_MAKERS, "send_mail", "give_up", "refuse", "outage", "set_meal", "give_voucher", "nap", "end")
# In a procedure, these are no calls.
_NOT_SIDE_BY_SIDE = ("outage", "end")
# A move that has nothing to act on is drawn again, so the share of moves that start work is above this.
_NEW_WORK_RATE = 0.18
# About how many points are passed by a direct call, and by a task with two calls.
_CRASH_RANGES = (6, 20)


@dataclass(frozen=True)
class Move:
    play: Callable
    weight: float
    starts_work: bool
    needs: Callable | None
    drawers: dict


def move(weight, *, starts_work=False, needs=None, **drawers):
    """Registers `function(sim, **arguments)` as a move, with a drawer for each argument.

    The function returns a few words on what happened.
    One that `starts_work` needs no earlier task, and each story has at least one kind of those.
    One that `needs` something is drawn only while `needs(sim)` holds.
    """

    def register(function):
        MOVES[function.__name__] = Move(function, weight, starts_work, needs, drawers)
        return function

    return register


class NothingFits(Exception):
    """The move has nothing to act on."""


class Draw(random.Random):
    """Draws the moves of one story.

    Each story has only some of the moves, steps and keys. Rare sequences, such as four calls on one key with no
    worker in between, come far sooner that way than when everything is always possible.
    """

    def __init__(self, seed):
        super().__init__(seed)
        self.sim, self.story = None, []
        self._weights = {
            name: each.weight * self.choice([0, 1, 1, 3]) for name, each in MOVES.items() if not each.starts_work
        }
        starters = [name for name, each in MOVES.items() if each.starts_work]
        self._starters = self.choices(starters, [MOVES[name].weight for name in starters], k=self.choice([1, 1, 2, 3]))
        self.steps = [self.choice(_MAKERS), *self.sample(_STEPS, self.randint(0, 3))]
        self.steps += [UNDOS[step] for step in self.steps if step in UNDOS and self.random() < 0.6]
        self.trips = self.choice(["A", "A", "AB", "ABC"])
        self.tenants = self.choice([["acme"], ["acme"], ["acme", "bolt"]])
        self.threads = self.choice([[None], [None], [None, "chat"], ["chat"]])
        self.crash_rate = self.choice([0, 0, 0.2, 0.5])
        self.child_rate = self.choice([0, 0, 0.3, 0.7])
        self.procedure_rate = self.choice([0, 0, 0.5, 1])
        self.group_rate = self.procedure_rate and self.choice([0, 0.3, 0.7])
        self.halt_rate = self.choice([0, 0.4, 0.8])

    def moves(self, sim):
        """Yields the story's moves, each chosen for the state that those before it have led to."""
        self.sim = sim
        for _ in range(self.choice([0, 1, 1, 2])):
            yield self._remember(self._drawn("deploy"))
        for _ in range(self.randint(6, 18)):
            yield self._remember(self._repeated() or self._new())
        if sim.old and sim.unfinished():
            yield {"move": "work", "old": True}
        yield self._drawn("finish")

    def _remember(self, move):
        self.story.append(move)
        return move

    def _repeated(self):
        earlier = [move for move in self.story if move["move"] != "deploy"]
        if earlier and self.random() < 0.12:
            return dict(self.choice([earlier[-1], self.choice(earlier)]))
        return None

    def _new(self):
        while True:
            if not self.sim.tasks or self.random() < _NEW_WORK_RATE:
                return self._drawn(self.choice(self._starters))
            names = [name for name, weight in self._weights.items() if weight] or self._starters
            with suppress(NothingFits):
                return self._drawn(self.choices(names, [self._weights.get(name, 1) for name in names])[0])

    def _drawn(self, name):
        if MOVES[name].needs and not MOVES[name].needs(self.sim):
            raise NothingFits
        drawn = {key: drawer(self) for key, drawer in MOVES[name].drawers.items()}
        return {"move": name} | {key: value for key, value in drawn.items() if value is not None}

    def pick(self, options):
        if not (options := list(options)):
            raise NothingFits
        return self.choice(options)


def one_of(*options):
    return lambda draw: draw.choice(options)


def sometimes(chance):
    return lambda draw: draw.random() < chance or None


def a_task(suits):
    """The name of a task for whose row `suits(sim, row)` holds. Now and then of any task, to try the refusals."""
    return lambda draw: draw.sim.name_of(draw.pick(_rows(draw, suits))["task_id"])


def a_filter(suits, *fields):
    """A filter such as {"tenant": "acme"}, which some task that suits the move matches."""
    return lambda draw: draw.pick({name: row[name]} for row in _rows(draw, suits) for name in fields if row[name])


def _rows(draw, suits):
    rows = [draw.sim.tasks[id] for id in draw.sim.names if id in draw.sim.tasks]
    if draw.random() < 0.03:
        return rows
    return [row for row in rows if suits(draw.sim, row) and (row["role"] != "notice" or draw.random() < 0.3)]


def a_new_id(draw):
    """Now and then an id that is spelled like one of those that the engine makes."""
    if draw.sim.submissions and draw.random() < 0.15:
        return f"{draw.choice(list(draw.sim.submissions))}.redo-1"
    return f"t{len(draw.story) + 1}"


def a_tenant(draw):
    return draw.choice(draw.tenants)


def a_thread(draw):
    return draw.choice(draw.threads)


def as_procedure(draw):
    return draw.random() < draw.procedure_rate or None


def a_plan(draw, *, nested=False):
    """Many plans end in a step that halts the task, since most decisions need a task that is part way."""
    plan = [_a_step_of_a_plan(draw, nested) for _ in range(draw.randint(1, 2))]
    if is_child(plan[-1]) and draw.random() < 0.4:
        steps = ["send_mail", *a_plan(draw, nested=True), draw.choice(["refuse", "outage", "give_up"])]
        plan[-1:] = [_a_child(draw, steps), "again"]
    if draw.random() < draw.halt_rate / (4 if nested else 1):
        plan.append(_a_halting_step(draw))
    return plan


def _a_step_of_a_plan(draw, nested):
    if not nested and draw.random() < draw.child_rate:
        return _a_child(draw, a_plan(draw, nested=True))
    if draw.random() >= draw.group_rate:
        return _step(draw, draw.choice(draw.steps))
    kind = draw.choice(GROUPS)
    names = [each for each in draw.steps if not (kind.startswith("all") and each in _NOT_SIDE_BY_SIDE)]
    steps = [_step(draw, draw.choice(names)) for _ in range(draw.randint(1, 2))]
    if kind != "compensate" and not nested and draw.random() < draw.child_rate:
        steps.append(_a_child(draw, a_plan(draw, nested=True)))
    return {kind: [*steps, _a_halting_step(draw)] if draw.random() < 0.6 else steps}


def _a_child(draw, plan):
    return {"errand": plan} if draw.random() < min(draw.procedure_rate, 0.6) else plan


def _a_halting_step(draw):
    trip = draw.choice(draw.trips)
    return draw.choice([f"charge {trip} 500", f"charge {trip} 500", f"book_room {trip}", "refuse"])


def a_keyed_step(draw):
    """Often one that acts on an effect that has been made: it undoes that, or asks for it again."""
    made = [effect for effect in draw.sim.world.effects if effect.tool in UNDOS and effect.state == "done"]
    if made and draw.random() < 0.6:
        effect = draw.choice(made)
        return f"{UNDOS[effect.tool] if effect.stands else effect.tool} {effect.subject}"
    return _step(draw, draw.choice([step for step in draw.steps if step in _MAKERS]))


def _step(draw, name):
    if name == "charge":
        return f"charge {draw.choice(draw.trips)} {draw.choice([50, 50, 500])}"
    if name in ("set_meal", "give_voucher"):
        return f"{name} {draw.choice(draw.trips)} {draw.choice([10, 20])}"
    return f"{name} {draw.choice(draw.trips)}" if name in _KEYED else name


# For a move that runs in a process of the app: whether in the old one, and where that crashes.
IN_A_PROCESS = {
    "old": lambda draw: (draw.sim.old is not None and draw.random() < 0.5) or None,
    "crash": lambda draw: draw.randint(1, draw.choice(_CRASH_RANGES)) if draw.random() < draw.crash_rate else None,
}
