"""What a task's log is made of: its steps, their rows, and how they are masked."""
