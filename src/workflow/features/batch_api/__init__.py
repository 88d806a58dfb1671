"""Requests that go through the provider's Batch API: gathered into jobs, and handed back to their tasks."""
