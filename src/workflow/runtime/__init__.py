"""Carries out what `core` decides."""
