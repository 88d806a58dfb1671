"""The events of a task, for `stream` in its own process and for `watch` in any."""
