"""What holds a process's tasks back: rates, paused tools and crash isolation."""
