"""Python's cycle collector, while tasks run.

Tasks in flight hold many objects and leave no cycles. At Python's own threshold the collector walks those objects
again and again, finds nothing, and takes a sixth of the CPU.
"""

import gc
from collections.abc import Callable

_THRESHOLD = 20_000
_PYTHONS_OWN = (700, 2000)  # up to 3.12, and since


def collect_less_often() -> Callable[[], None]:
    """Leaves alone a threshold that the program has chosen. Returns how to put Python's own back."""
    before = gc.get_threshold()[0]
    if before not in _PYTHONS_OWN:
        return lambda: None
    gc.set_threshold(_THRESHOLD)

    def restore() -> None:
        if gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(before)

    return restore
