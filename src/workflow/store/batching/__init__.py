"""Batches in SQL: their files, their share of the queue, and their jobs at the provider."""
