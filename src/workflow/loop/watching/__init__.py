"""What a caller or a watcher hears of a task."""
