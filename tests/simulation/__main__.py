"""Searches for failing stories for as long as it is told to, or replays saved ones. Exits 1 if any fails."""

import argparse
import gc
import itertools
import json
import re
import sys
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from tests.simulation.environment import Environment
from tests.simulation.shrinking import MAX_REPLAYS, shrink
from tests.simulation.stories import play, play_seed
from tests.support.postgres import Postgres


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=60, help="how long to search, before shrinking; 0 plays one story")
    add("--seed", type=int, default=0, help="that of the first story; each later story takes the next")
    add("--database", choices=["sqlite", "postgres"], default="sqlite")
    add("--only", default="", metavar="REGEX", help="shrink only the failures whose titles match")
    add("--max-replays", type=int, default=MAX_REPLAYS, help="for shrinking one failure")
    add("--patience", type=float, default=30, help="the seconds after which a move has hung")
    add("--save", type=Path, metavar="FOLDER", help="write each shrunk story there, as JSON")
    add("--replay", type=Path, nargs="+", metavar="FILE", help="play these saved stories, and do not search")
    return parser.parse_args()


def search(environment, options):
    """Returns whether any story failed."""
    began, first, counts = time.monotonic(), {}, Counter()
    for seed in itertools.count(options.seed):
        playback = play_seed(environment, seed)
        seconds = round(time.monotonic() - began, 1)
        counts.update(playback.failures.keys())
        for title in playback.failures.keys() - first.keys():
            first[title] = seed, seconds, playback
            print(f"{seconds:6} s  seed {seed}  {title}", flush=True)
        if seconds >= options.seconds:
            break
    print(f"\nPlayed seeds {options.seed} to {seed}. Kinds of failure: {len(first)}.")

    for title, (seed, seconds, playback) in sorted(first.items()):
        print(f"\nStories: {counts[title]}. The first was seed {seed}, after {seconds} s.")
        if not re.search(options.only, title):
            print(title)
            continue
        shrunk = shrink(environment, playback, title, options.max_replays)
        print(shrunk.describe(title), flush=True)
        if options.save:
            found = {"failure": title, "seed": seed, "story": shrunk.story_until(title)}
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{re.sub(r'[^a-zA-Z]+', '-', title)}.json").write_text(json.dumps(found) + "\n")
    return bool(first)


def replay(environment, paths):
    """Returns whether any story failed."""
    has_failed = False
    for path in paths:
        playback = play(environment, json.loads(path.read_text())["story"])
        print(f"{path}: {'fails' if playback.failures else 'passes'}")
        for title in playback.failures:
            print(playback.describe(title), end="\n\n", flush=True)
            has_failed = True
    return has_failed


def main():
    options = parse_arguments()
    gc.set_threshold(20_000)  # as the command does; at Python's own, collecting takes much of the time
    with (
        Postgres() if options.database == "postgres" else nullcontext() as postgres,
        Environment(postgres, patience=options.patience) as environment,
    ):
        return replay(environment, options.replay) if options.replay else search(environment, options)


if __name__ == "__main__":
    sys.exit(main())
