"""Undoing an operation with its tool's undo, and a task that undoes all that another did."""
