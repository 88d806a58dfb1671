"""Shrinks a story to a short one that fails in the same way."""

import inspect

from tests.simulation.drawing import MOVES
from tests.simulation.stories import play

# Bounds the time that one failure takes. Most need about half as many.
MAX_REPLAYS = 80


def shrink(environment, playback, title, max_replays=MAX_REPLAYS):
    """Returns the playback of the simplest story that was found to have the failure `title`."""
    tried = []
    while True:
        before = playback
        for simplifications in (_without_moves, _with_simpler_moves):
            # After a success it goes on from the same place, since what came before has just been tried.
            place = 0
            while place < len(candidates := list(simplifications(playback.story_until(title)))):
                if (story := candidates[place]) not in tried:
                    if len(tried) == max_replays:
                        return playback
                    tried.append(story)
                    if title in (replayed := play(environment, story)).failures:
                        playback = replayed
                        continue
                place += 1
        if playback is before:
            return playback


def _without_moves(story):
    for size in (4, 1) if len(story) > 8 else (1,):
        for start in range(0, len(story) - 1, size):
            yield [*story[:start], *story[min(start + size, len(story) - 1) :]]


def _with_simpler_moves(story):
    for place, move in enumerate(story):
        parameters = inspect.signature(MOVES[move["move"]].play).parameters
        for key, value in move.items():
            simpler = [move | {key: each} for each in _shorter(value)]
            is_required = key == "move" or (key in parameters and parameters[key].default is inspect.Parameter.empty)
            if not is_required:
                simpler.append({name: each for name, each in move.items() if name != key})
            for each in simpler:
                yield [*story[:place], each, *story[place + 1 :]]


def _shorter(value):
    """A list less one of its items, at any depth."""
    if isinstance(value, dict):
        for key, item in value.items():
            for each in _shorter(item):
                yield value | {key: each}
    if isinstance(value, list):
        for place, item in enumerate(value):
            yield [*value[:place], *value[place + 1 :]]
            for each in _shorter(item):
                yield [*value[:place], each, *value[place + 1 :]]
