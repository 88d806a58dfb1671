"""Defaults that the commands' help shows, and so must be quick to import."""

# Enough to hide a model's latency, and few enough for a provider's usual rate limits.
DEFAULT_CONCURRENCY = 16
DEFAULT_LEASE_SECONDS = 30.0
