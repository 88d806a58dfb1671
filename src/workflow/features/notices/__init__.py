"""Tasks that call an agent's `on_blocked` or `on_finished` tool."""
