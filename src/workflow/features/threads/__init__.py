"""Tasks that continue the history of another: follow-ups, and the tasks of a thread."""
