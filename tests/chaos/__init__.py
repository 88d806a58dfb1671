"""Kills and freezes real workers, and restarts Postgres, while they run tasks. Run: python -m tests.chaos"""
