"""Python's cycle collector, as the `workflow` command sets it. The library leaves it alone.

Tasks in flight hold many objects and leave no cycles. At Python's own threshold the collector walks those objects
again and again, finds nothing, and takes a sixth of the CPU.
"""

import gc

_THRESHOLD = 20_000


def collect_less_often() -> None:
    gc.set_threshold(_THRESHOLD)
