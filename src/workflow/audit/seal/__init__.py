"""Digests of the log as it stands, and their comparison with the log as it has since become."""
