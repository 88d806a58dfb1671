"""Removes what tasks stored: their words, the copies of their results, or their rows."""
