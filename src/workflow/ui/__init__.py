"""The operators' read-only page."""
