"""Claims tasks, and carries out what `loop` decides for them."""
