"""Tells callers, `logging` and OpenTelemetry what was committed."""
