"""Notices that the log was restored from a backup, and goes on afterwards without repeating an effect."""
