"""Tasks and their steps in SQL."""
