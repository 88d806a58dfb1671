"""Tasks that carry out another task's call of `Agent.as_tool`."""
