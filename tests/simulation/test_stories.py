"""Fixed seeds of the simulation. A failure is printed as a short story, with the command that plays it again."""

import pytest

from tests.simulation.environment import Environment
from tests.simulation.shrinking import shrink
from tests.simulation.stories import play_seed

EVERYDAY_SEEDS = range(6)
# Half a minute or so on each database.
SLOW_SEEDS = {"sqlite": range(6, 56), "postgres": range(56, 81)}
# With the time for a move to hang, and for the story to be shrunk.
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def environment(request):
    with Environment(request.getfixturevalue("postgres") if request.param == "postgres" else None) as environment:
        yield environment


def assert_sound(environment, seed):
    playback = play_seed(environment, seed)
    if not playback.failures:
        return
    title = next(iter(playback.failures))
    # Each replay of a hang takes the whole of the environment's patience.
    shown = playback if title.startswith("hang") else shrink(environment, playback, title)
    command = f"uv run python -m tests.simulation --seconds 0 --seed {seed} --database {environment.database}"
    pytest.fail(f"{shown.describe(title)}\n\nTo see all {len(playback.failures)} of its failures: {command}", False)


@pytest.mark.parametrize("seed", EVERYDAY_SEEDS)
@pytest.mark.parametrize("environment", ["sqlite"], indirect=True)
def test_a_few_stories_break_no_invariant(environment, seed):
    assert_sound(environment, seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "seed"),
    [(database, seed) for database, seeds in SLOW_SEEDS.items() for seed in seeds],
    indirect=["environment"],
)
def test_many_stories_break_no_invariant(environment, seed):
    assert_sound(environment, seed)
