"""The walks of tests/exhaustive."""

import pytest

from tests.exhaustive.moves import Model
from tests.exhaustive.scenarios import SCENARIOS
from tests.exhaustive.search import STUCK, Move, Violation, explore
from tests.exhaustive.undoing import TAKEN_AWAY, UNDO_SCENARIOS, UndoModel, UndoScenario
from tests.exhaustive.world import FALSE_SUCCESS


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "small" else pytest.mark.slow) for name in SCENARIOS]
)
def test_every_interleaving_keeps_the_guarantees(name):
    assert explore(Model(SCENARIOS[name])).states > 1000


@pytest.mark.slow
@pytest.mark.parametrize("name", UNDO_SCENARIOS)
def test_every_interleaving_of_an_undo_and_its_replays_keeps_the_guarantees(name):
    assert explore(UndoModel(UNDO_SCENARIOS[name])).states > 1000


@pytest.mark.parametrize(
    ("without", "problem"), [("replays_check_the_version", FALSE_SUCCESS), ("undos_check_for_replays", TAKEN_AWAY)]
)
def test_an_undo_needs_both_of_its_checks(without, problem):
    with pytest.raises(Violation, match=problem):
        explore(UndoModel(UndoScenario(by_engine=without.startswith("undos"), **{without: False})))


class Counter:
    """Goes up by one or doubles, as far as 12."""

    start = 1

    def __init__(self, bad=None, ends=(12,)):
        self.broken_promise, self.is_end = lambda number: "Bad" if number == bad else None, ends.__contains__

    def moves(self, number):
        moves = [Move("add", number + 1, helps=number != 11), Move("double", number * 2)]
        return [move for move in moves if move.state <= 12]


def test_the_walk_reaches_every_state_once():
    assert explore(Counter(ends=(11, 12))) == (12, 17)


def test_a_trace_is_a_shortest_one():
    with pytest.raises(Violation, match=r"Bad, after:\n   1\. add\n") as caught:
        explore(Counter(bad=10))
    assert caught.value.trace == ["add", "double", "add", "double"]


def test_an_end_that_only_a_fault_leads_to_does_not_count():
    with pytest.raises(Violation, match=STUCK):
        explore(Counter())
