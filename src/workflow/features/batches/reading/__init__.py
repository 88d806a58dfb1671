"""From a file, or from Python objects, to records."""
