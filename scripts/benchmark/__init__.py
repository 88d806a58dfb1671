"""Measures this engine beside a bare loop and three peers. Start at `__main__`."""
