"""Procedures: tasks in which a plain function makes the calls, and no model does."""
