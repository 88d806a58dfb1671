"""Tells `logging` and OpenTelemetry what was committed."""
