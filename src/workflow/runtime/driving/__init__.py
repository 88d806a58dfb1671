"""Carries out what `decide` asks for, for one claimed task."""
