"""Going on after a restore."""
