"""Reads the log for people: reports, timelines, figures, `verify` and seals."""
