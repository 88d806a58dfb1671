"""The apps that the demo and the manual run."""
