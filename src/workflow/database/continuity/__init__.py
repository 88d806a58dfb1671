"""Whether this is the log that was used before, with every commit that it had then."""
