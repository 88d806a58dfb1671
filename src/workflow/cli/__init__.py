"""The `workflow` command."""
