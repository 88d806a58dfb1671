"""Holds requests and tools back: rates, quotas, outages and concurrency."""
