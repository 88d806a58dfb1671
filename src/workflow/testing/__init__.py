"""A test kit for agents and their tools."""
