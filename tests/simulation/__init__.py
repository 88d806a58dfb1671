"""A simulation of the whole product: seeded random stories, played through the public API against a small world.

    uv run python -m tests.simulation --seconds 60 --seed 1 --database sqlite

A story is a list of moves, each a JSON object such as `{"move": "undo", "task": "t1"}`. To add a move, write one
function under `@move` in `moves`. To add an invariant, write one under `@check` in `checks`.
"""
