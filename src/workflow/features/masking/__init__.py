"""Hides sensitive values in whatever is shown of the log."""
