"""Calls that another program makes through a `Ledger`, each of which is a task with no model."""
