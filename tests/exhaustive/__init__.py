"""Walks every interleaving of two tasks on one key and their workers, through the product's own rules.

- `search` is the walk. It knows nothing of workflow.
- `world` is what a state holds, and the promises that each state must keep.
- `canon` makes states that behave alike equal, so that there are finitely many.
- `rules` makes the calls to `decide`, `outcomes`, `transition`, `apply` and `judge`. It decides nothing itself.
- `workers` stands in for the driver and the database, and `moves` for everything around them.
- `scenarios` says which moves each walk has.
- `undoing`, `inheriting` with `mail`, and `children` are walks of their own, for the binders.

To add a behaviour, add a generator to `moves.MOVES` and a switch to `Scenario`. A new kind of action needs a case in
`Rules.next_action`, which raises until it has one. New fields of `Call` and `Operation` are part of a state unasked;
one that holds a time must be aged in `canon`.
"""
