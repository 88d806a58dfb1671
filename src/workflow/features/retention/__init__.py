"""Erasing and pruning: removes what tasks stored, and keeps what stops a repeat."""
